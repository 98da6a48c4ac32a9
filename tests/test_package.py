import inspect
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import torch

import metalearn as ml

ROOT = Path(__file__).parents[1]

PUBLIC = {
    ml: """ALPaCA ANIL Algorithm BOIL CAVIA Callback FOMAML FineTune GradNorm GradientBased IMAML
        InputError MAML MAMLPlusPlus MetaCurvature MetaGradient MetaSGD MetalearnError Muon
        Outcome Predictor ProtoMAML ProtoNet Pruner R2D2 Reptile SupportSet Task Trainer
        WarmupCosine approximate backward check evaluate grad inner load models nn rl tasks""",
    ml.nn: """BatchNorm1d BatchNorm2d BatchNorm3d Bilinear Conv1d Conv2d Conv3d ConvTranspose2d
        Embedding FastWeights GroupNorm LayerNorm Linear Module MultiheadAttention Quantizer
        Sequential WithContext capture functional materialize stop_gradient swapped""",
    ml.inner: """Adadelta Adagrad Adam AdamW Adamax Clipped Muon RMSprop SGD State UpdateRule
        advance conjugate_gradient implicit influence start trajectory unroll""",
    ml.models: "Conv4 Forecaster MLP Policy Pretrained RecurrentPolicy ResNet12 SignalNet",
    ml.rl: """Bandit GymnasiumTasks MAMLTRPO MAMLVPG Navigation PolicyGradient ProMP RL2
        TrustRegion cheetah_direction""",
    ml.tasks: """FSMol Fixed Generated Images InputFormat Labelled Mixed Omniglot Oscillators
        Series Sinusoids Sounds Table TaskSource Texts""",
}


def test_the_public_names_are_the_promised_ones():
    for module, names in PUBLIC.items():
        assert sorted(module.__all__) == names.split()
        assert all(getattr(module, name).__doc__ for name in module.__all__)


def documented_callables():
    """Each public name, and each public method where it is first defined."""
    for module in PUBLIC:
        for name in module.__all__:
            if not callable(value := getattr(module, name)) or value is ml.MetalearnError:
                continue
            if not getattr(value.__init__, "__module__", "").startswith("torch."):
                yield name, value  # torch documents the arguments of the layers that are its own
            owners = [c for c in getattr(value, "__mro__", ()) if "metalearn" in c.__module__]
            for owner in owners:
                for member in vars(owner):
                    is_new = not any(hasattr(base, member) for base in owner.__mro__[1:])
                    if is_new and not member.startswith("_") and callable(getattr(owner, member)):
                        yield f"{name}.{member}", getattr(owner, member)


def test_every_public_docstring_explains_each_argument():
    missing = []
    for name, value in documented_callables():
        if name.endswith((".init", ".update")) and name.partition(".")[0] in ml.inner.__all__:
            value = getattr(ml.inner.UpdateRule, name.partition(".")[2])  # a protocol
        listed = re.findall(r"^ +(\w+): \S", value.__doc__ or "", re.MULTILINE)
        missing += [
            f"{name}({argument})"
            for argument, parameter in inspect.signature(value).parameters.items()
            if argument not in ("self", *listed)
            and not argument.startswith("_")
            and not (parameter.kind.name.startswith("VAR") and argument in ("args", "kwargs"))
        ]
    assert not missing


def test_public_objects_say_what_they_hold(tmp_path):
    sinusoids, model = ml.tasks.Sinusoids(shots=5), ml.models.MLP(1, 1)
    maml, task = ml.MAML(model, loss=torch.nn.MSELoss(), lr=0.005), sinusoids.task("test", 0)
    optimizer = torch.optim.Adam(maml.parameters())
    labelled = ml.tasks.Labelled(torch.randn(200, 2), torch.arange(200) % 25, shots=2)
    support = task.support_x, task.support_y
    for value, expected in [
        (sinusoids, "Sinusoids(shots=5, queries=10)"),
        (labelled, "classes={'train': 15, 'val': 5, 'test': 5}"),
        (ml.tasks.Mixed([sinusoids]), "Mixed(sources=[Sinusoids(shots=5"),
        (ml.tasks.Fixed(test=[task]), "Fixed(test=1)"),
        (ml.rl.Navigation(horizon=7), "horizon=7"),
        (task, "Task(support_x=float32[5, 1], "),
        (maml, "lr=0.005, steps=1, norm='support'"),
        (maml.make_support_set(*support), "SupportSet(x=float32[5, 1], y=float32[5, 1], steps=1)"),
        (ml.MetaGradient(maml), "algorithm='MAML', execution='auto'"),
        (ml.Trainer(maml, sinusoids, optimizer, run_dir=tmp_path, steps=3), "step=0, steps=3)"),
        (ml.Predictor.from_algorithm(maml, sinusoids, support), "Predictor(model='MLP'"),
        (ml.Pruner(model, optimizer), "Pruner(sparsity=0.0"),
        (ml.GradNorm(2), "GradNorm(weights=[1.0, 1.0])"),
        (ml.WarmupCosine(optimizer, total_steps=9), "WarmupCosine(total_steps=9, warmup=0.05)"),
    ]:
        assert expected in repr(value) and " at 0x" not in repr(value)


def test_help_and_the_version_do_not_import_torch():
    script = """if True:
        import contextlib, sys
        from metalearn.cli import main
        names = "train evaluate check compare adapt predict score export".split()
        for line in ["--help", "--version", *(f"{name} --help" for name in names)]:
            with contextlib.suppress(SystemExit):
                assert main(line.split()) == 0
        assert "torch" not in sys.modules
    """
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert "== Groups ==" in output and "usage: metalearn export" in output


def distributions(requirements):
    return {re.match(r"[\w-]+", each)[0].lower().replace("_", "-") for each in requirements}


def code_in(*folders):
    return "".join(p.read_text("utf-8") for each in folders for p in (ROOT / each).rglob("*.py"))


def imported(code, indent=" *"):
    statement = rf"^{indent}(?:from (\w+)\S* import |import (\w+))"
    by_name = r'|(?:optional_library|import_module)\("(\w+)' if indent else ""
    modules = set(map("".join, re.findall(statement + by_name, code, re.MULTILINE)))
    own = {"metalearn", "benchmarks", "docs", "examples", *sys.stdlib_module_names}
    providers = packages_distributions()
    return distributions(providers.get(module, [module])[0] for module in modules - own)


def test_the_code_imports_exactly_the_declared_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = {name: distributions(each) for name, each in project["optional-dependencies"].items()}
    required, code = distributions(project["dependencies"]), code_in("metalearn")
    for_scripts, for_docs = extras.pop("benchmark"), extras.pop("docs")
    plugins = "joblib", "submitit", "optuna"  # Hydra imports these
    optional = set().union(*(extras[name] for name in extras.keys() - {"dev", *plugins}))
    anywhere = imported(code) | {"tensorboard"}  # which torch.utils.tensorboard imports
    assert imported(code, indent="") <= required <= anywhere <= required | optional
    assert all(f'"{name}"' in code for name in optional - anywhere)  # from a list of names
    assert imported(code_in("benchmarks", "examples")) - required - optional == for_scripts
    assert imported(code_in("docs")) <= required | for_docs


def test_a_wheel_trains_from_another_folder_and_its_library_needs_no_hydra(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    script = (
        "import sys, metalearn; assert 'hydra' not in sys.modules;"
        "from metalearn.cli import composition, main; print(composition.CONFIGS);"
        "sys.exit(main('train run_dir=a trainer.steps=1 trainer.test_tasks=2 trainer.val_tasks=2'"
        ".split()))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert Path(output.decode().strip()) == tmp_path / "site/metalearn/configs"
    assert (tmp_path / "a/results.json").exists()
    assert (tmp_path / "site/metalearn/execution/cpu/native/convolution.cpp").exists()
