"""Published figures, and how our runs differ from the protocols behind them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """
    Attributes:
        run, retest: Names in the catalogue.
        after: The inner steps whose scores are shown, if not only the last.
    """

    what: str
    published: str
    run: str
    differences: str
    retest: str | None = None
    after: tuple[int, ...] = ()


_ONE_STEP = "The source does not give its steps; ours is one"
_PROTONET = "One query in training, not five; augmented; 1,028 training characters, not 1,200"

FIGURES = [
    Figure(
        "Sinusoid, MAML, after 1, 5 and 10 steps",
        "0.67, 0.38, 0.35",
        "sinusoid_maml",
        "The inner rate of the authors' code, 0.001. At the paper's 0.01, a few tasks diverge",
        after=(1, 5, 10),
    ),
    Figure("Sinusoid, Meta-SGD, 5-shot", "0.48", "sinusoid_metasgd_5", _ONE_STEP),
    Figure("Sinusoid, Meta-SGD, 10-shot", "0.26", "sinusoid_metasgd_10", "The same"),
    Figure("Sinusoid, Meta-Curvature, 5-shot", "0.41", "sinusoid_metacurvature_5", "The same"),
    Figure("Sinusoid, Meta-Curvature, 10-shot", "0.20", "sinusoid_metacurvature_10", "The same"),
    Figure(
        "Omniglot, fully connected, learn2learn's settings",
        "88.9%",
        "omniglot_fc",
        "Whole alphabets are held out",
    ),
    Figure(
        "Omniglot, fully connected, the paper's settings",
        "89.7%",
        "omniglot_fc_paper",
        "Batch norm's scale and shift adapt; torch's initial weights",
    ),
    Figure(
        "Omniglot, MAML",
        "98.7%",
        "omniglot_5w1s",
        "Whole alphabets are held out; bfloat16; a third of the paper's 60,000 steps, annealed",
    ),
    Figure("Omniglot, ProtoNet, 5-way", "98.8%", "omniglot_protonet", _PROTONET),
    Figure("Omniglot, ProtoNet, 20-way", "96.0%", "omniglot_protonet", "The same run", "20-way"),
]
#: The mean ΔAUPRC at 16 shots, from the result files of FS-Mol's authors.
FSMOL_FIGURES = {
    "The authors' random forest": "0.098",
    "Their multitask GNN": "0.117",
    "Their GNN-MAML": "0.165",
    "Their ProtoNet, on a GNN and fingerprints": "0.211",
}
