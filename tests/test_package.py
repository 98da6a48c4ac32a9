import os
import subprocess
import sys
import zipfile
from pathlib import Path

import metalearn as ml

ROOT = Path(__file__).parents[1]

PUBLIC = {
    ml: """ALPaCA ANIL Algorithm BOIL CAVIA Callback FOMAML FineTune GradNorm GradientBased IMAML
        InputError MAML MAMLPlusPlus MetaCurvature MetaGradient MetaSGD MetalearnError Muon
        Outcome Predictor ProtoMAML ProtoNet Pruner R2D2 Reptile SupportSet Task Trainer
        WarmupCosine approximate backward check evaluate grad inner load models nn rl tasks""",
    ml.nn: """BatchNorm1d BatchNorm2d BatchNorm3d Bilinear Conv1d Conv2d Conv3d ConvTranspose2d
        Embedding GroupNorm LayerNorm Linear Module MultiheadAttention Quantizer Sequential
        WithContext capture functional materialize stop_gradient swapped""",
    ml.inner: """Adadelta Adagrad Adam AdamW Adamax Clipped RMSprop SGD UpdateRule
        conjugate_gradient implicit trajectory unroll""",
    ml.models: "Conv4 MLP Policy Pretrained ResNet12 SignalNet",
    ml.rl: """Bandit GymnasiumTasks MAMLTRPO MAMLVPG Navigation PolicyGradient ProMP TrustRegion
        cheetah_direction""",
    ml.tasks: """FSMol Fixed Generated Images InputFormat Labelled Mixed Omniglot Oscillators
        Sinusoids Table TaskSource Texts""",
}


def test_the_public_names_are_the_promised_ones():
    for module, names in PUBLIC.items():
        assert sorted(module.__all__) == names.split()
        assert all(getattr(module, name).__doc__ for name in module.__all__)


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
