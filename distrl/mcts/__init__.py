"""Tree search over many games at once: PUCT (Silver et al. 2018) and Gumbel (Danihelka et al. 2022)."""
