"""mctx on pgx's Connect Four, with a whole move of all games as one compiled function."""

import jax
import jax.numpy as jnp
import mctx
import pgx
from pgx.experimental import auto_reset

from benchmarks.search.method import WORK, layers, report, seed_and_hidden

GAME = pgx.make("connect_four")


def predict(weights, state):
    x = state.observation.transpose(0, 3, 1, 2).reshape(WORK.games, -1).astype(jnp.float32)
    for weight, bias in weights[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    output = x @ weights[-1][0] + weights[-1][1]
    return jnp.where(state.legal_action_mask, output[:, :-1], -1e9), jnp.tanh(output[:, -1])


def imagine(weights, key, action, state):
    after = jax.vmap(GAME.step)(state, action)
    logits, value = predict(weights, after)
    goes_on = 1.0 - after.terminated
    reward = after.rewards[jnp.arange(WORK.games), state.current_player]
    return mctx.RecurrentFnOutput(
        reward=reward, discount=-goes_on, prior_logits=logits, value=value * goes_on
    ), after


@jax.jit
def move(weights, state, key):
    key, for_search, for_resets = jax.random.split(key, 3)
    logits, value = predict(weights, state)
    root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=state)
    found = mctx.muzero_policy(
        weights, for_search, root, imagine, WORK.simulations, ~state.legal_action_mask, dirichlet_alpha=1.0
    )
    step = jax.vmap(auto_reset(GAME.step, GAME.init))
    return step(state, found.action, jax.random.split(for_resets, WORK.games)), key


def main(seed: int, hidden: list[int]) -> None:
    weights, key = jax.device_put(layers(seed, hidden)), jax.random.PRNGKey(seed)
    carried = [jax.vmap(GAME.init)(jax.random.split(key, WORK.games)), key]

    def play() -> int:
        carried[:] = jax.block_until_ready(move(weights, *carried))
        return WORK.games

    report(play, None)


if __name__ == "__main__":
    main(*seed_and_hidden())
