import copy
import sys

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces, wrappers

import metalearn as ml
from metalearn.core.task import task_tensors
from tests.rl.environments import Corridor, Rail, Thermostat, corridor, thermostat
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
    episodes = tasks.sample("test", range(2)).query_x.episodes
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
        (lambda rng: wrappers.TimeLimit(Corridor(3), 10**6), "1,000,000 steps.*at most 10,000"),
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
        (
            lambda rng: wrappers.TransformObservation(corridor(rng), lambda o: o / 2 + 0.25, None),
            "whole numbers from -3 to 3",
        ),
        (SHARED, "make_env must be a function"),
        (lambda rng: SHARED, "same environment"),
        (lambda rng: None, "returned a NoneType"),
        ("tests.rl.environments.missing", "make_env: cannot import"),
    ],
)
def test_a_faulty_environment_is_named(make, message):
    with pytest.raises(ml.InputError, match=message):
        learner(ml.rl.GymnasiumTasks(make))[1].sample("train", range(4))


def test_adapting_plays_the_given_rollouts_and_leaves_the_environment_open():
    algorithm, env = learner(rails(), eval_rollouts=7)[0], Rail()
    open_before = Rail.open_now
    algorithm.adapt_to_environment(env, steps=1, rollouts=3, horizon=2)
    assert (len(env.taken), Rail.open_now, algorithm.eval_rollouts) == (12, open_before, 7)
    with pytest.raises(ml.InputError, match="env is a str"):
        algorithm.adapt_to_environment("Pendulum-v1")


def test_a_horizon_stands_in_for_a_time_limit():
    algorithm, tasks = learner(ml.rl.GymnasiumTasks(lambda rng: Corridor(9), horizon=6))
    assert tasks.task("train", 0).query_x.episodes.mask.sum() == 30
    assert algorithm.adapt_to_environment(Corridor(9)).returns == [-6, -6]


def test_an_environment_that_ignores_its_seed_gets_a_warning(caplog):
    learner(ml.rl.GymnasiumTasks(corridor))[1].task("train", 0)
    assert not caplog.text
    unseeded = changed(reset=lambda **_: (np.random.rand(2, 1), {}))
    learner(ml.rl.GymnasiumTasks(unseeded))[1].task("train", 0)
    assert "cannot be repeated" in caplog.text


def test_a_task_drawn_from_the_global_generator_still_follows_from_its_key():
    drawn = []
    source = ml.rl.GymnasiumTasks(lambda rng: drawn.append(np.random.rand()) or corridor(rng))
    for _ in range(2):
        learner(source)[1].task("test", 0)
    assert drawn[0] != drawn[-2] == drawn[-1]


def test_without_gymnasium_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ml.InputError, match=r"pip install gymnasium.*'gymnasium'"):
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
    algorithm, tasks = learner(
        ml.rl.GymnasiumTasks(make), rollouts=40, lr=0.3, extra_step_scale=1.0
    )
    tasks.task("train", 0)  # which scales the observations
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


def rails(wrap=lambda env: env, max_envs=32, **options):
    def make(rng):
        return wrap(Rail(rng.choice([-1.5, 1.5]), **options))

    return ml.rl.GymnasiumTasks(make, horizon=6, max_envs=max_envs)


def played(source, split="test", precision=torch.float64, **options):
    torch.manual_seed(0)
    algorithm, tasks = learner(source, **options)
    algorithm.to(precision)
    return tasks.sample(split, range(3))


@pytest.mark.parametrize(
    ("low", "high", "dtype", "reached"),
    [
        (-0.1, 0.1, np.float64, (-0.1, 0.1)),
        (-0.1, 0.3, np.float16, (-0.0999, 0.3)),
        (10, np.inf, np.float32, (10, 12)),
        (-np.inf, -10, np.float64, (-12, -10)),
        (10, np.finfo(np.float32).max, np.float32, (10, 12)),
        (-np.inf, np.inf, np.float32, (-1, 1)),
    ],
)
def test_actions_lie_in_the_space_and_spread_over_it(low, high, dtype, reached):
    env = Rail(actions=spaces.Box(low, high, (1,), dtype))
    algorithm = ml.rl.MAMLVPG(ml.models.Policy(2, 1, hidden=[4], activation="tanh"))
    policy = algorithm.adapt_to_environment(env, horizon=1, steps=0, rollouts=200)
    assert min(env.taken) <= reached[0] and max(env.taken) >= reached[1]
    assert len(set(env.taken)) > 100
    assert all(env.action_space.contains(policy.act([0, 0])) for _ in range(30))
    assert all(map(env.action_space.contains, policy(100 * torch.randn(30, 2)).numpy()))


def test_an_unprepared_environment_keeps_its_actions_and_its_reward_normalisation():
    env = Rail(actions=spaces.Box(10, np.inf, (1,)))
    algorithm = ml.rl.MAMLVPG(ml.models.Policy(2, 1), prepare_environment=False)
    policy = algorithm.adapt_to_environment(wrappers.NormalizeReward(env), horizon=1, steps=0)
    assert set(env.taken) == {10} and policy.act([0, 0]) == 10 and policy.returns[0] < -1


@pytest.mark.parametrize(
    "form",
    [
        lambda values: values[::-1].copy()[::-1],
        lambda values: np.broadcast_to(values, (2,)),
        lambda values: values.astype(">f8"),
        torch.from_numpy,
        list,
    ],
    ids=["reversed view", "read-only", "big-endian", "tensor", "list"],
)
def test_observations_of_any_form_are_used_as_they_are(form):
    integers = spaces.Box(-9, 9, (2,), np.int64)
    source = rails(lambda env: wrappers.TransformObservation(env, form, integers))
    assert_same(task_tensors(played(source)), task_tensors(played(rails())), 0)
    policy = learner(source)[0].adapt_to_environment(Rail(), horizon=2)
    seen = np.array([0.3, 0.1])
    assert policy.act(form(seen), sample=False) == policy(torch.from_numpy(seen)[None]).numpy()


@pytest.mark.parametrize("precision", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "options", [{}, {"bootstrap": False, "gae_lambda": 0.8, "normalize": False}]
)
def test_a_constant_in_the_rewards_of_equally_long_episodes_changes_nothing(options, precision):
    plain, shifted = (played(rails(offset=n), "test", precision, **options) for n in (0, 1e6))
    assert plain.query_x.advantages.abs().max() > 1e-3
    assert_same(shifted.query_x.advantages, plain.query_x.advantages, 1e-5)
    assert_same(shifted.query_x.mean_return(), plain.query_x.mean_return() + 6e6, 1e-6)


def test_e_maml_has_a_baseline_at_the_first_step():
    gains = [
        tasks.query_x.mean_return(0.99) - tasks.extras["usual_return"]
        for tasks in (played(rails(offset=n), "train", e_maml=1.0) for n in (0, 100))
    ]
    assert gains[0].all()
    assert_same(*gains)


def test_a_cost_for_each_step_still_favours_short_episodes():
    rollouts = played(ml.rl.GymnasiumTasks(corridor), rollouts=40).unbind()[0].query_x
    lengths, first = rollouts.episodes.mask.sum(1), rollouts.advantages[:, 0]
    assert torch.corrcoef(torch.stack([lengths, first]))[0, 1] < -0.5


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.NormalizeReward,
        lambda env: wrappers.ClipReward(wrappers.NormalizeReward(env), -0.1, 0.1),
        lambda env: wrappers.TimeLimit(wrappers.NormalizeReward(env), 6),
    ],
)
def test_returns_are_in_the_environments_own_units(wrap):
    assert_same(task_tensors(played(rails(wrap))), task_tensors(played(rails())), 0)
    env = wrap(Rail())
    before = repr(env)
    learner(rails())[0].adapt_to_environment(env, horizon=2)
    assert repr(env) == before


def test_running_observation_statistics_settle_before_the_first_episode():
    def drift(**options):
        source = ml.rl.GymnasiumTasks(lambda rng: wrappers.NormalizeObservation(thermostat(rng)))
        return (
            played(source, rollouts=1, **options).support_x[0].episodes.observations[:, 0, 0].std()
        )

    # Without earlier data, the first observation is its own mean. It should have a spread of 1.
    assert drift() > 0.4 > 0.05 > drift(prepare_environment=False)


@pytest.mark.parametrize("noise", [1e-3, 1e-6, 1e-12])
def test_a_sensor_that_was_at_rest_does_not_swamp_the_policy(noise):
    algorithm, tasks = learner(rails(noise=noise))
    tasks.task("train", 0)
    seen = []
    algorithm.model.network.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    algorithm.model(torch.tensor([[0.1, 0.0], [0.1, 0.4], [0.1, 0.5]], dtype=torch.float64))
    place, force = seen[0].T
    assert_same(place, ((0.1 - algorithm.model.centre) * algorithm.model.scale)[0].expand(3))
    assert force[0].abs() < 1 and 3 < force[1] < force[2] < 35


class Mixing(torch.nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.layer, self.mix = torch.nn.Linear(2, 2), mix
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.mix(self, self.layer(x)), torch.zeros(2)


@pytest.mark.parametrize(
    "mix",
    [
        lambda self, y: y.cumsum(0),
        lambda self, y: y.flip(0).cumsum(0).flip(0),
        lambda self, y: y - y.mean(0),
        lambda self, y: y / len(y),
        lambda self, y: y + self.calls.add_(1),
        lambda self, y: torch.nn.functional.dropout(y, 0.5, self.training),
    ],
    ids=["earlier rows", "later rows", "mean", "count", "earlier calls", "dropout"],
)
def test_a_policy_whose_rows_are_not_independent_is_refused(mix):
    policy = Mixing(mix)
    with pytest.raises(ml.InputError, match="depends on other rows"):
        ml.evaluate(ml.rl.MAMLVPG(policy), ml.rl.Navigation(horizon=4), count=1)
    assert policy.calls == 0


def test_a_policy_that_writes_to_its_output_acts_as_it_learns():
    def clear_first(self, y):
        y[:, 0] = 0
        return y

    tasks = ml.rl.MAMLVPG(Mixing(clear_first)).bind_tasks(ml.rl.Navigation(horizon=3))
    means = tasks.task("test", 0).query_x.episodes.policy[..., :2]
    assert not means[..., 0].any() and means[..., 1].any()


def test_a_method_with_its_own_adapt_plays_with_the_adapted_weights():
    class Own(ml.rl.MAMLVPG):
        def adapt(self, x, y, *, steps=None, ways=None):
            return super().adapt(x, y, steps=steps, ways=ways)

    policy, source = ml.models.Policy(2, 2, hidden=[4]).double(), ml.rl.Navigation(horizon=3)
    own, plain = (kind(policy).bind_tasks(source).task("test", 0) for kind in (Own, ml.rl.MAMLVPG))
    assert_same(task_tensors(own), task_tensors(plain))


def test_max_envs_bounds_the_open_environments_and_changes_no_episode():
    Rail.open_now = Rail.most_open = 0
    few = played(rails(max_envs=2), "train")
    assert (Rail.most_open, Rail.open_now) == (2, 0)
    assert_same(task_tensors(few), task_tensors(played(rails(), "train")))
    ragged = [played(ml.rl.GymnasiumTasks(corridor, max_envs=n), rollouts=1) for n in (1, 3)]
    assert_same(*map(task_tensors, ragged))


def test_only_training_changes_the_learner():
    source = ml.rl.GymnasiumTasks(thermostat, horizon=3)
    algorithm = ml.rl.MAMLVPG(ml.models.Policy(2, 1, hidden=[4]), rollouts=2, lr=1e-6)
    before = copy.deepcopy(algorithm.state_dict())
    tasks = algorithm.bind_tasks(source)
    ml.evaluate(algorithm, source, count=2)
    algorithm.adapt_to_environment(thermostat(np.random.default_rng(0)))
    assert_same(algorithm.state_dict(), before, 0)
    tasks.task("train", 0)
    assert algorithm.horizon == 3 and (algorithm.model.centre - 290).abs().max() < 5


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
