"""The runs behind the results page."""

from dataclasses import dataclass, field

MANY_TASKS = "trainer.test_tasks=5000"
TWENTY_WAY = {"20-way": "data.ways=20"}


@dataclass(frozen=True)
class Entry:
    """
    Attributes:
        retests: Overrides for ``metalearn evaluate``, by a name.
        seconds: Stop training after this long, and test what there is.
    """

    overrides: str
    threads: int = 1
    retests: dict[str, str] = field(default_factory=dict)
    seconds: int | None = None


def _five_minutes(algorithm: str, validate_every: int, steps: int | None = None) -> Entry:
    """A method with a schedule must know its length, so it gets the steps that fill the time."""
    overrides = (
        f"experiment=omniglot_5w1s algorithm={algorithm} execution=batched "
        f"trainer.validate_every={validate_every}"
    )
    return Entry(f"{overrides} trainer.steps={steps}") if steps else Entry(overrides, seconds=300)


# The paper's inner rate, and a schedule in place of most of its steps.
_ANNEALED_MAML = (
    "experiment=omniglot_5w1s algorithm.lr=2.0 scheduler=warmup_cosine optimizer.lr=0.003 "
    "trainer.dtype=bfloat16 trainer.steps=20000 trainer.validate_every=4000 "
    f"trainer.val_tasks=1000 {MANY_TASKS}"
)
PAPERS = {
    "sinusoid_maml": Entry("experiment=sinusoid_maml"),
    **{
        f"sinusoid_{method}_{shots}": Entry(f"experiment=sinusoid_{method} data.shots={shots}")
        for method in ("metasgd", "metacurvature")
        for shots in (5, 10)
    },
    "omniglot_fc": Entry(f"experiment=omniglot_fc {MANY_TASKS}"),
    "omniglot_fc_paper": Entry(f"experiment=omniglot_fc_paper {MANY_TASKS}"),
    "omniglot_5w1s": Entry(_ANNEALED_MAML),
    "omniglot_protonet": Entry("experiment=omniglot_protonet", retests=TWENTY_WAY),
}
_HARDER = TWENTY_WAY | {"within alphabet": "data.ways=20 data.within_alphabet=true"}
QUICK = {"omniglot_quick": Entry("experiment=omniglot_quick", 2, _HARDER)}

ALGORITHMS = {
    **{
        name: _five_minutes(name, 100)
        for name in ("maml", "fomaml", "boil", "metasgd", "metacurvature", "cavia", "protomaml")
    },
    **{name: _five_minutes(name, 150) for name in ("anil", "protonet", "r2d2", "finetune")},
    "imaml": _five_minutes("imaml", 15),
    "reptile": _five_minutes("reptile", 150, steps=2250),
    "mamlpp": _five_minutes("mamlpp", 30, steps=450),
}
#: ``python -m benchmarks.write_tables`` writes these files.
_TABLES = {
    "chem97": "data.task_column=school data.target_column=score data.kind=regression data.shots=5",
    "cigar": "data.task_column=state data.target_column=sales data.order_column=year data.lags=2",
    "verbagg": "data.task_column=id data.target_column=r2 data.shots=4",
    "gapminder": "data.task_column=country data.target_column=lifeExp data.order_column=year",
    "txhousing": (
        "data.task_column=city data.target_column=sales data.order_column=date data.lags=[1,2,12]"
    ),
}
TABLES = {
    name: Entry(f"experiment=table data.root=$METALEARN_DATA/{name}.csv {columns}")
    for name, columns in _TABLES.items()
}
FSMOL = {"fsmol": Entry("experiment=fsmol data.root=$METALEARN_DATA/fsmol.parquet", threads=2)}
_ALONE = "trainer.compare_finetune=false"
RETURNS = {
    "navigation_seed0": Entry("experiment=navigation"),
    **{f"navigation_seed{n}": Entry(f"experiment=navigation seed={n} {_ALONE}") for n in (1, 2)},
    **{
        f"navigation_{name}": Entry(f"experiment=navigation algorithm={name} {_ALONE}")
        for name in ("maml_vpg", "promp")
    },
    "bandit": Entry("experiment=bandit"),
    "cheetah_direction": Entry("experiment=cheetah_direction"),
    "cheetah_direction_seed1": Entry(f"experiment=cheetah_direction seed=1 {_ALONE}"),
}
_SHORT_FC = "experiment=omniglot_fc execution=batched trainer.steps=2000 trainer.test_tasks=2000"
PRUNING = {
    "unpruned": Entry(_SHORT_FC),
    "pruned_50": Entry(f"{_SHORT_FC} pruning=magnitude pruning.sparsity=0.5"),
    "pruned_90": Entry(f"{_SHORT_FC} pruning=magnitude pruning.sparsity=0.9"),
}
BALANCING = {
    f"balancing_{name}": Entry(f"experiment=oscillator execution=batched balancing={name}")
    for name in ("gradnorm", "none")
}
CATALOGUE = PAPERS | QUICK | ALGORITHMS | TABLES | FSMOL | RETURNS | PRUNING | BALANCING
