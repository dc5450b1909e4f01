"""The manual's code, the examples and the package, run as a user would."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from forked import Program
from table import LOOPBACK
from tokenizers import Tokenizer, models, pre_tokenizers

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )


def run(folder, *arguments, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | LOOPBACK | environment
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_beside_torch(folder, script, *arguments):
    code, output = Program(script, arguments, folder / "log", LOOPBACK).result()
    assert code == 0, output
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    # What torchrun would set, but only from where the page says that it needs it.
    ranks = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "RANK": "0", "WORLD_SIZE": "1"}
    start = "dist.init_process_group"
    code = code_of(page).replace(start, f"import os; os.environ.update({ranks}); {start}")
    (script := tmp_path / "page.py").write_text(f"{code}\nprint('the end')", encoding="utf-8")
    output = (run_beside_torch if "torch" in code else run)(tmp_path, script)
    assert output.endswith("the end\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.whole)])
def test_an_installed_copy_runs_the_readme(source, tmp_path):
    if source == "wheel":
        run(tmp_path, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    site = tmp_path / "site"
    run(
        tmp_path,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        package,
    )
    code = code_of(ROOT / "README.md") + "\nprint(adamite.__file__)"
    assert run(tmp_path, "-c", code, PYTHONPATH=str(site)).startswith(str(site))
    assert (site / "adamite" / "py.typed").exists()


def test_the_demo_learns_digits(tmp_path):
    output = run(tmp_path, ROOT / "examples" / "digits.py", "plot.png")
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) > 96
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_fine_tuning_follows_torch(tmp_path):
    words = Tokenizer(models.WordLevel({word: k for k, word in enumerate("?abc")}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=4, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("a b c " * 50)
    command = ROOT / "examples" / "finetune.py", "text.txt", "--model", tmp_path, "--lr", "0.02"
    run_beside_torch(tmp_path, *command, "--checkpoint", "run.pt", "--stop-after", "11")
    output = run_beside_torch(tmp_path, *command, "--checkpoint", "run.pt", "--compare")
    assert "Resumed after step 11" in output
    assert "Resumed after step 30" in run_beside_torch(tmp_path, *command, "--checkpoint", "run.pt")
    first, last = map(float, re.search(r"Loss ([\d.]+) -> ([\d.]+)", output).groups())
    assert last < 1.15 < 1.3 < first  # from four tokens alike to the three that occur
    assert float(output.split()[-1]) < 1e-4


@pytest.mark.whole
def test_the_torchrun_example_resumes_on_other_ranks(tmp_path):
    losses = []
    for ranks in "21":
        launcher = (
            "torch.distributed.run",
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            free_port(),
        )
        output = run(
            tmp_path,
            "-m",
            *launcher,
            "--nproc-per-node",
            ranks,
            ROOT / "examples" / "sharded.py",
            "saved",
        )
        losses += map(float, re.findall(r"loss ([\d.]+)", output))
    assert "step 100" in output
    assert max(losses[5:]) < losses[3] < losses[0]
