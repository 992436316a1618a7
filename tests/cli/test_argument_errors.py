import subprocess
import sys

COMMANDS = [
    "plan --config.train.learning_rate=1",
    "plan --checkpoint missing",
    "bench step --layers 3",
    "bench step --instruction-tokens 0",
    "doctor --checkpoint missing",
    "doctor --config.camera.hfov=1.2",
]


def test_plan_bench_and_doctor_reject_arguments_without_importing_jax(tmp_path):
    program = (
        "import sys; sys.modules.update(jax=None, scipy=None)\n"
        "from adageo_jax.cli.main import main\n"
        f"for command in {COMMANDS}: main(command.split())"
    )
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert process.stderr.count("adageo: error: ") == len(COMMANDS)
