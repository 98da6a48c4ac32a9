import sys

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces, wrappers

import metalearn as ml
from metalearn.core.task import task_tensors
from tests.rl.environments import Corridor, Thermostat, corridor, thermostat
from tests.support import assert_same

SOURCES = {
    "navigation": lambda: ml.rl.Navigation(horizon=8),
    "bandit": ml.rl.Bandit,
    "corridor": lambda: ml.rl.GymnasiumTasks(corridor),
    "thermostat": lambda: ml.rl.GymnasiumTasks(thermostat),
}


def learner(source, **options):
    policy = ml.models.Policy(**source.model_arguments(), hidden=[8]).double()
    algorithm = ml.rl.MAMLVPG(policy, **{"rollouts": 5} | options)
    return algorithm, algorithm.bind_tasks(source)


@pytest.mark.parametrize("name", SOURCES)
def test_a_tasks_rollouts_depend_only_on_its_key(name):
    _, tasks = learner(SOURCES[name]())
    first, second, third = tasks.sample("train", range(3)).unbind()
    alone = tasks.task("train", 2)
    assert_same(task_tensors(alone), task_tensors(third))
    assert not torch.equal(first.query_x.episodes.actions, second.query_x.episodes.actions)
    assert not torch.equal(first.query_x.episodes.actions, first.support_x[0].episodes.actions)


def test_navigation_follows_the_papers_rules():
    _, tasks = learner(ml.rl.Navigation(horizon=30, goal=(0.1, 0.1)), rollouts=200, steps=0)
    episodes = tasks.task("train", 0).query_x.episodes
    assert episodes.truncated.any() and not episodes.truncated.all()
    for actions, rewards, mask, is_truncated in zip(
        episodes.actions, episodes.rewards, episodes.mask, episodes.truncated, strict=True
    ):
        away, expected = -torch.tensor([0.1, 0.1]).double(), []
        for action in actions:
            away = away + (0.1 * action).clamp(-0.1, 0.1)
            expected.append(-away.norm())
            if has_arrived := away.abs().max() < 0.01:
                break
        assert mask.sum() == len(expected) and is_truncated != has_arrived
        assert_same(
            rewards, torch.cat([torch.stack(expected), rewards.new_zeros(30 - len(expected))])
        )


def test_a_bandits_arm_pays_with_its_own_chance():
    task = learner(ml.rl.Bandit(arms=2), rollouts=4000, steps=0)[1].task("train", 0)
    actions, rewards = task.query_x.episodes[1:3]
    paid = torch.stack([rewards[actions == arm].mean() for arm in range(2)])
    assert_same(paid, task.extras["chances"], 0.03)


def test_gymnasium_episodes_keep_their_length_and_how_they_ended():
    _, tasks = learner(ml.rl.GymnasiumTasks(corridor), rollouts=400, steps=0)
    Corridor.steps_taken = 0
    episodes = tasks.sample("train", range(2)).query_x.episodes
    assert Corridor.steps_taken == episodes.mask.sum() == -episodes.rewards.sum()
    lengths, ends = episodes.mask.sum(2), episodes.final_observations.argmax(2) - 3
    assert len(lengths.unique()) > 4 and (lengths[episodes.truncated] == 12).all()
    assert all(
        len(own[~cut].unique()) == 1 for own, cut in zip(ends, episodes.truncated, strict=True)
    )
    assert (ends[~episodes.truncated].abs() == 3).all()
    assert (lengths[~episodes.truncated] == 12).any()  # it arrived at the last step
    assert len(episodes.observations[0, :, 0].argmax(1).unique()) == 3


def changed(**attributes):
    def make(rng):
        env = Thermostat(20)
        vars(env).update(attributes)
        return wrappers.TimeLimit(env, 3)

    return make


SHARED = thermostat(np.random.default_rng(0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rng: Corridor(3), "no time limit.*TimeLimit"),
        (lambda rng: wrappers.TimeLimit(Corridor(3), 10**6), "above the 10,000"),
        (changed(observation_space=spaces.Dict(a=spaces.Discrete(2))), "FlattenObservation"),
        (changed(action_space=spaces.MultiDiscrete([2, 2])), "action space MultiDiscrete"),
        (changed(action_space=spaces.Box(0, 5, (1,), np.int64)), "floating-point"),
        (
            lambda rng: wrappers.TransformReward(corridor(rng), lambda r: np.nan),
            "reward.*not finite",
        ),
        (changed(reset=lambda **_: (np.full((2, 1), np.inf), {})), "observation.*not finite"),
        (lambda rng: (corridor if rng.random() < 0.5 else thermostat)(rng), "same spaces"),
        (changed(reset=lambda **_: np.zeros((2, 1))), "reset must return"),
        (changed(reset=lambda **_: (np.zeros(3), {})), "does not fit"),
        (
            lambda rng: wrappers.TransformObservation(corridor(rng), lambda o: 9, None),
            "does not fit",
        ),
        (lambda rng: wrappers.TransformReward(corridor(rng), lambda r: [r, r]), "one number"),
        (lambda rng: SHARED, "same environment"),
        (lambda rng: None, "returned a NoneType"),
        ("tests.rl.environments.missing", "cannot be imported"),
    ],
)
def test_a_faulty_environment_is_named(make, message):
    with pytest.raises(ml.InputError, match=message):
        learner(ml.rl.GymnasiumTasks(make))[1].sample("train", range(4))


def test_a_horizon_stands_in_for_a_time_limit():
    algorithm, tasks = learner(ml.rl.GymnasiumTasks(lambda rng: Corridor(9), horizon=6))
    assert algorithm.adapt_to_environment(Corridor(9)).returns == [-6, -6]
    assert tasks.task("test", 0).query_x.episodes.mask.sum() == 30


def test_an_environment_that_ignores_its_seed_gets_a_warning(caplog):
    learner(ml.rl.GymnasiumTasks(corridor))
    assert not caplog.text
    learner(ml.rl.GymnasiumTasks(changed(reset=lambda **_: (np.random.rand(2, 1), {}))))
    assert "cannot be repeated" in caplog.text


def test_without_gymnasium_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ml.InputError, match="pip install 'gymnasium'"):
        ml.rl.GymnasiumTasks(corridor)


def test_a_policy_that_does_not_fit_is_named():
    for policy, message in [
        (ml.models.Policy(2, 3), "Policy.2, 2, discrete=False"),
        (ml.models.MLP(2, 4), "4 logits"),
        (ml.models.Policy(5, 2), "observations of 2 values"),
        (ml.models.MLP(2, 2, dropout=0.1), "Remove dropout"),
    ]:
        with pytest.raises(ml.InputError, match=message):
            ml.evaluate(ml.rl.ProMP(policy), ml.rl.Navigation(horizon=2), count=1)


@pytest.mark.parametrize("make", [corridor, thermostat])
def test_an_adapted_policy_plays_better_and_exports(make, tmp_path):
    algorithm, _ = learner(ml.rl.GymnasiumTasks(make), rollouts=40, lr=0.3, extra_step_scale=1.0)
    env = make(np.random.default_rng(1))
    policy = algorithm.adapt_to_environment(env, steps=8)
    assert len(policy.returns) == 9 and policy.returns[-1] > policy.returns[0] + 2
    observation, _ = env.reset(seed=0)
    assert env.action_space.contains(policy.act(observation))
    batch = torch.as_tensor(np.stack([observation] * 2))
    expected = torch.as_tensor(np.stack([policy.act(observation, sample=False)] * 2))
    policy.export(tmp_path / "policy.pt2")
    policy.export(tmp_path / "policy.onnx")
    assert_same(torch.export.load(tmp_path / "policy.pt2").module()(batch), expected, 1e-4)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert_same(torch.as_tensor(session.run(None, {"input": batch.numpy()})[0]), expected, 1e-4)


def test_the_cheetah_is_paid_for_its_velocity_in_its_own_direction():
    pytest.importorskip("mujoco")
    signs = set()
    for seed in range(6):
        env = ml.rl.cheetah_direction(np.random.default_rng(seed))
        assert isinstance(env, gymnasium.Env)
        env.reset(seed=0)
        _, reward, *_, info = env.step(np.full(6, 0.5, np.float32))
        signs.add(round((reward + 0.05 * 1.5) / info["x_velocity"], 4))
    assert signs == {-1, 1}
