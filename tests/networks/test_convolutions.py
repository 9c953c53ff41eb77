import gymnasium
import pytest
import torch
from builders import model_and_collector, resolve
from torch import nn

from distrl import InputError
from distrl.agent.policy import Policy
from distrl.core.specs import Column
from distrl.networks.convolutions import BoardEncoder, GridEncoder, ImageEncoder, as_board
from distrl.networks.settings import NetworkSettings
from distrl.networks.shapes import smallest_side

SMALL = "network.encoder=board", "network.blocks=1", "network.channels=8", "network.encoder_width=16"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def published(name):
    if name == "simple":
        return [nn.Conv2d(3, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2)]
    if name == "nature_cnn":
        return [
            nn.Conv2d(3, 32, 8, 4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, 2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3, 1),
        ]
    layers = []
    for inputs, width in [(3, 16), (16, 32), (32, 32)]:
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.MaxPool2d(3, 2)]
        for _ in range(2):
            first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
            layers.append(Residual(nn.ReLU(), first, nn.ReLU(), second))
    return layers


@pytest.mark.parametrize(("name", "least"), [("simple", 20), ("nature_cnn", 36), ("resnet", 15)])
def test_each_encoder_is_the_published_network_down_to_its_smallest_image(name, least):
    settings = NetworkSettings(encoder=name, activation="relu", encoder_width=5)
    column = Column((least, least + 23, 3), "uint8", kind="image")
    ours, plain = ImageEncoder(column, settings, torch.float32), nn.Sequential(*published(name), nn.ReLU())
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(ours.layers.parameters()), plain.parameters())
    images = torch.randint(256, (4, *column.shape), dtype=torch.uint8)
    features = plain(images.permute(0, 3, 1, 2) / 255).permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(ours(images), ours.dense(features).relu())
    halved = ImageEncoder(column, settings, torch.bfloat16)
    halved.load_state_dict(ours.state_dict())
    torch.testing.assert_close(halved(images), ours(images), atol=0.05, rtol=0.05)
    assert smallest_side(name) == least
    with pytest.raises(RuntimeError):
        plain(torch.zeros(1, 3, least - 1, least))


@pytest.mark.parametrize(("peak", "codes"), [(255, 15), (4, 4), (1, 0)])
def test_the_grid_encoder_sees_each_small_code_as_a_plane_of_its_own(peak, codes):
    settings = NetworkSettings(encoder="grid", activation="relu", encoder_width=9)
    ours = GridEncoder(Column((5, 6, 2), "uint8", peak=peak, kind="image"), settings, torch.float32)
    grids = torch.randint(min(peak, 20) + 1, (4, 5, 6, 2), dtype=torch.uint8)
    marks = nn.functional.one_hot(grids.long(), 21)[..., 1 : 1 + codes].flatten(3)
    maps = ours.layers[0](torch.cat([grids / peak, marks], 3).permute(0, 3, 1, 2)).relu()
    torch.testing.assert_close(ours(grids), ours.dense(maps.permute(0, 2, 3, 1).flatten(1)).relu())


def test_the_board_encoder_is_a_plain_residual_network_whose_first_outputs_do_not_grow_with_depth():
    settings = NetworkSettings(encoder="board", activation="relu", blocks=20, channels=40, encoder_width=50)
    ours = BoardEncoder(Column((6, 7, 3), "uint8", kind="image"), settings, torch.float32)
    boards = torch.randint(256, (4, 6, 7, 3), dtype=torch.uint8)
    x = ours.stem(boards.permute(0, 3, 1, 2) / 255).relu()
    for first, second in zip(ours.first, ours.second, strict=True):
        x = (x + nn.Sequential(first, nn.ReLU(), second)(x)).relu()
    assert x.shape == (4, 40, 6, 7)
    expected = ours.dense(ours.head(x).relu().permute(0, 2, 3, 1).flatten(1)).relu()
    torch.testing.assert_close(ours(boards), expected)
    assert 0.1 < expected.std() < 2


@pytest.mark.parametrize(
    ("env", "make"),
    [
        ("distrl/ConnectFour-v0", {"id": "distrl/ConnectFour-v0"}),
        ("openspiel:connect_four", {"id": "distrl/OpenSpiel-v0", "game": "connect_four"}),
    ],
)
def test_a_games_vector_becomes_its_board(env, make):
    config, _ = resolve(f"env={env}", *SMALL)
    assert not config.normalize_observations
    game = gymnasium.make(**make)
    game.reset()
    for column in (2, 2, 2):
        vector = game.step(column)[0]["board"]
    (board,) = as_board(torch.tensor(vector[None]), config.network.board_shape)
    assert board[:, :, :2].sum((0, 2)).tolist() == [0, 0, 3, 0, 0, 0, 0]
    if "openspiel" in env:  # the side to move
        assert (board[:, :, -1] == -1).all()


@pytest.mark.parametrize(
    "keys",
    [
        "env=distrl/TicTacToe-v0 alphazero.simulations=4 alphazero.warmup_steps=0 alphazero.batch_size=8",
        "env=CartPole-v1 network.board_shape=[1,2,2] ppo.rollout_length=8",
        "env=Pendulum-v1 network.board_shape=[1,1,2] algorithm=sac ddpg.warmup_steps=0 ddpg.batch_size=8",
    ],
)
def test_each_algorithm_trains_it_and_loads_it(keys):
    state, rollout = model_and_collector(*SMALL, *keys.split(), "envs_per_actor=4")
    before = state.parameters.weights.named()["policy.encoder.images.0.stem.weight"]
    for _ in range(2):
        state.update(rollout.collect())
    assert (state.parameters.weights.named()["policy.encoder.images.0.stem.weight"] != before).any()
    env = gymnasium.make(keys.split()[0].removeprefix("env="))
    assert env.action_space.contains(Policy(state.policy_snapshot(), False, 0).act(env.reset(seed=0)[0]))
    if state.parts.spaces.is_game:
        assert len(state.parts.algorithm._task.symmetries) == 8


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("env=CartPole-v1 network.encoder=board", "say in network.board_shape"),
        ("env=CartPole-v1 network.encoder=board network.board_shape=[1,2,3]", "vector 'obs' of 6 values"),
        ("env=lessons:Stripes network.encoder=board network.board_shape=[1,2,3]", "for an image remove it"),
        ("env=CartPole-v1 network.blocks=2", "network.blocks is for network.encoder=board"),
        ("env=lessons:Stripes network.encoder=board network.blocks=64 network.channels=1024", "the limit is"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_fix(keys, message):
    with pytest.raises(InputError, match=message):
        resolve(*keys.split())
