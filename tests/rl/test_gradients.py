"""Estimators, advantages and TRPO's Hessian, against enumeration and plain loops."""

import pytest
import torch
import torch.distributions as D

import metalearn as ml
from benchmarks import estimators
from benchmarks.results_page import RECORDS, read_records
from metalearn.rl import advantages
from metalearn.rl.distributions import Categorical, Gaussian
from metalearn.rl.rollouts import Episodes
from tests.support import assert_matches_finite_differences, assert_same, meta_gradient

PLAIN = {
    "discount": 0.9,
    "gae_lambda": 1.0,
    "baseline": True,
    "bootstrap": True,
    "normalize": False,
}


def small(kind=ml.rl.MAMLTRPO, discrete=False, **options):
    source = ml.rl.Bandit(arms=3) if discrete else ml.rl.Navigation(horizon=5)
    policy = ml.models.Policy(**source.model_arguments(), hidden=[4], activation="tanh")
    algorithm = kind(policy.double(), **{"rollouts": 6, "lr": 0.2} | options)
    return algorithm, algorithm.bind_tasks(source).sample("train", range(3))


def test_the_listed_episodes_are_all_that_there_are():
    chances = [estimators.chance_of(path, estimators.START) for path in estimators.PATHS]
    assert sum(chances).item() == pytest.approx(1, abs=1e-12)
    assert {len(states) for states, *_ in estimators.PATHS} == {2, 3}


@pytest.mark.parametrize("execution", ["loop", "batched"])
def test_dice_and_e_maml_are_unbiased(execution):
    assert estimators.bias({"estimator": "dice"}, one_episode=False, execution=execution) < 1e-12
    assert estimators.bias({"e_maml": 1.0}, one_episode=True, execution=execution) < 1e-12


def test_the_manual_shows_each_estimators_bias():
    assert estimators.rows() == read_records(RECORDS / "figures")["estimators"]["rows"]
    assert estimators.bias({}, one_episode=False) > 0.05


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ml.rl.MAMLVPG, {"steps": 2, "e_maml": 0.5, "start_weight": 0.3}),
        (ml.rl.MAMLTRPO, {"estimator": "dice", "learn_rates": True}),
        (ml.rl.ProMP, {"kl_penalty": 1.0, "entropy_bonus": 0.1}),
    ],
)
@pytest.mark.filterwarnings("ignore:Calling an algorithm")
def test_the_meta_gradient_is_the_objectives_in_each_execution(kind, options, discrete):
    algorithm, tasks = small(kind, discrete, **options)
    assert_matches_finite_differences(algorithm, tasks.unbind()[0], entries=2)
    expected = meta_gradient(algorithm, tasks)
    assert_same(meta_gradient(algorithm, tasks, "batched", recompute=True), expected)


def test_the_objective_sees_the_policies_that_acted():
    algorithm, tasks = small(steps=2)
    for task in tasks.unbind():
        played = [*task.support_x, task.query_x]
        for rollouts, weights in zip(played, algorithm._adapted_path(task), strict=True):
            assert rollouts.kl(algorithm.policy_on(rollouts, weights)).abs() < 1e-14
        assert (
            task.query_x.kl(algorithm.policy_on(task.query_x, algorithm._adapted_path(task)[0]))
            > 1e-6
        )


@pytest.mark.parametrize("execution", ["loop", "batched"])
@pytest.mark.parametrize("discrete", [False, True])
def test_the_fisher_product_is_the_hessian_of_the_adapted_policys_kl(discrete, execution):
    algorithm, tasks = small(discrete=discrete, steps=2, learn_rates=True)
    own = dict(algorithm.named_parameters())
    vector = {name: torch.randn_like(parameter) for name, parameter in own.items()}
    kl = sum(
        task.query_x.kl(algorithm.policy_on(task.query_x, algorithm._adapted_path(task)[-1])) / 3
        for task in tasks.unbind()
    )
    slope = ml.grad(kl, own, create_graph=True)
    expected = ml.grad(sum((slope[name] * vector[name]).sum() for name in own), own)
    gradient = ml.MetaGradient(algorithm, execution=execution)
    assert_same(gradient.mean_over_tasks(algorithm._fisher_product, tasks, vector), expected)


@pytest.mark.parametrize("stride", [1, 2, 9])
def test_a_trpo_step_lowers_the_loss_within_its_bound(stride):
    algorithm, tasks = small(fisher_stride=stride)
    gradient, optimizer = (
        ml.MetaGradient(algorithm),
        ml.rl.TrustRegion(algorithm.parameters(), 0.02),
    )
    before = gradient.mean_over_tasks(algorithm._loss_and_kl, tasks)
    metrics = algorithm.take_outer_step(tasks, gradient, optimizer)
    after = gradient.mean_over_tasks(algorithm._loss_and_kl, tasks)
    assert after["loss"] < before["loss"] and 0.002 < after["kl"] == metrics["kl"] <= 0.02


def test_the_base_class_takes_one_step_whatever_a_subclass_calls_its_epochs():
    class Repeating(ml.rl.PolicyGradient):
        epochs = 3

        def take_outer_step(self, *arguments):
            for _ in range(self.epochs):
                metrics = super().take_outer_step(*arguments)
            return metrics

    method = Repeating(ml.models.Policy(1, 5, discrete=True), rollouts=3)
    tasks = method.bind_tasks(ml.rl.Bandit()).sample("train", range(2))
    optimizer = torch.optim.Adam(method.parameters())
    method.take_outer_step(tasks, ml.MetaGradient(method, execution="loop"), optimizer)
    assert {int(state["step"]) for state in optimizer.state.values()} == {3}


def test_a_line_search_that_fails_leaves_the_weights_as_they_were():
    weight = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    weight.grad, optimizer = torch.ones(2), ml.rl.TrustRegion([weight])
    flat = {"loss": torch.zeros(()), "kl": torch.zeros(())}
    optimizer.step(lambda: 0.0, fisher_product=lambda vector: vector, loss_and_kl=lambda: flat)
    assert weight.tolist() == [1, 2] and optimizer.latest_kl == 0
    with pytest.raises(ml.InputError, match="only with MAMLTRPO"):
        optimizer.step(lambda: 0.0)


def test_the_distributions_agree_with_torch():
    first, second = torch.randn(2, 5, 4, dtype=torch.float64)

    def normal(parameters):
        return D.Independent(D.Normal(parameters[:, :2], parameters[:, 2:].exp()), 1)

    for kind, reference in ((Gaussian, normal), (Categorical, lambda p: D.Categorical(logits=p))):
        actions = reference(first).sample()
        assert_same(kind(first).log_probability(actions), reference(first).log_prob(actions))
        assert_same(kind(first).entropy(), reference(first).entropy())
        assert_same(kind(first).kl(kind(second)), D.kl_divergence(*map(reference, (first, second))))
    uniform = (torch.arange(10_000.0).double().unsqueeze(1) + 0.5) / 10_000
    assert_same(
        Categorical(first[0]).sample(uniform).bincount() / 1e4, first[0].softmax(0).float(), 1e-3
    )
    drawn = Gaussian(first[0]).sample(uniform)
    assert_same(torch.cat([drawn.mean(0), drawn.std(0).log()]), first[0], 1e-3)


def with_advantages(episodes, **settings):
    return advantages.with_advantages(episodes, ml.rl.MAMLVPG(torch.nn.Linear(1, 1), **settings))


def episodes_of(lengths, truncated):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths).unsqueeze(1)).double()[None]
    observations, rewards = torch.randn(*mask.shape, 1).double(), torch.rand_like(mask)
    finals, cut = torch.randn(1, len(lengths), 1).double(), torch.tensor([truncated])
    return Episodes(observations * mask[..., None], mask, rewards * mask, mask, mask, finals, cut)


@pytest.mark.parametrize("gae_lambda", [0.0, 0.7, 1.0])
def test_gae_continues_a_truncated_episode_but_not_a_terminated_one(gae_lambda, monkeypatch):
    lengths, truncated = [5, 2, 5, 3], [True, True, False, False]
    episodes = episodes_of(lengths, truncated)
    values, finals = torch.randn_like(episodes.mask) * episodes.mask, torch.randn(1, 4).double()
    monkeypatch.setattr("metalearn.rl.advantages._linear_baseline", lambda *_: (values, finals))
    expected = torch.zeros(4, 5).double()
    for row, length in enumerate(lengths):
        later, advantage = finals[0, row] * truncated[row], 0
        for time in reversed(range(length)):
            error = episodes.rewards[0, row, time] + 0.9 * later - values[0, row, time]
            later, advantage = values[0, row, time], error + 0.9 * gae_lambda * advantage
            expected[row, time] = 0.9**time * advantage / 4
    found = with_advantages(episodes, **PLAIN | {"gae_lambda": gae_lambda})
    assert_same(found.advantages[0], expected)


def test_the_baseline_explains_a_return_that_follows_from_the_observation():
    episodes = episodes_of([1] * 40, [False] * 40)
    episodes = episodes._replace(rewards=3 + episodes.observations[..., 0] ** 2)
    assert with_advantages(episodes, **PLAIN).advantages.abs().max() < 1e-4


def test_normalised_advantages_ignore_the_rewards_size_and_the_padding():
    episodes, options = episodes_of([5, 2, 4] * 5, [False] * 15), PLAIN | {"normalize": True}
    expected = with_advantages(episodes, **options).advantages
    scaled = episodes._replace(rewards=1e4 * episodes.rewards)
    scaled = with_advantages(scaled, **options).padded_to(8).episodes
    assert_same(with_advantages(scaled, **options).advantages[..., :5], expected)
    nothing = episodes._replace(rewards=0 * episodes.rewards)
    assert not with_advantages(nothing, **options).advantages.any()


def test_a_baseline_does_not_explain_away_a_few_short_episodes():
    episodes = episodes_of([1] * 10, [False] * 10)
    wide = torch.randn(1, 10, 1, 8).double()
    found = with_advantages(
        episodes._replace(observations=wide, final_observations=wide[:, :, 0]), **PLAIN
    )
    assert_same(10 * found.advantages, episodes.rewards - episodes.rewards.mean(), 1e-4)


def test_padding_never_reaches_the_policy():
    algorithm, tasks = small(ml.rl.MAMLVPG)
    task, seen = tasks.unbind()[0], []
    episodes = task.query_x.episodes
    episodes.mask[:, -1], episodes.observations[:, -1] = 0, torch.nan
    algorithm.model.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    assert algorithm(task).isfinite() and all(x.isfinite().all() for x in seen)
