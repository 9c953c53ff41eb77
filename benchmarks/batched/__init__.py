"""W9 and G4: PPO on a simulator in torch, beside rsl_rl."""
