"""A token reaches the user's code, and no byte of a run, its mirror or what runmgr prints."""

import json
from pathlib import Path

import pytest

from runmgr import Run, credentials
from tests.support import cli, files_in, refused, write

SCRIPT = """
import os, signal, sys, hydra, torch, runmgr

API_KEY = "DUMMY0source0OLD0123456789"

class Client:
    def __init__(self):
        self.access_token, self.header = "", ""

@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    os.environ.update([open(".env").read().split("=")])
    with runmgr.Run(hparams=config) as run:
        model, client = torch.nn.Linear(1, 1), Client()
        print(config, run.hparams, os.environ["MY_API_KEY"])
        open("seen", "w").write(repr([sys.argv, run.hparams]))
        for step in run.steps(until=4):
            client.access_token = "dummy0client0".upper() + str(step) * 10
            client.header = f"Bearer {os.environ['HF_TOKEN']}"
            if step == 2:
                os.kill(os.getpid(), signal.SIGTERM)
        raise RuntimeError(config.url) if os.environ.get("FAIL") else SystemExit

main()
"""


def token(place, age="OLD"):
    return f"DUMMY0{place}0{age}0123456789"


def launch(age, *options, code, **variables):
    write("train.py", SCRIPT.replace("OLD", age))
    write(".env", f"MY_API_KEY={token('dotenv', age)}")
    url = f"https://me:{token('url', age)}@example.invalid/data"
    config = {"hub": {"api_key": token("config", age)}, "url": url, "hf_token": None}
    write("config.yaml", json.dumps(config | {"hydra": {"run": {"dir": "outputs"}}}))
    variables |= {"HF_TOKEN": token("environment", age), "RUNMGR_MIRROR": "mirror"}
    words = "launch", "train.py", *options, "--", f"hf_token={token('argument', age)}"
    return cli(*words, env=variables, code=code)


@pytest.mark.parametrize("options", [[], ["runmgr.retries=1"]], ids=["in process", "in a child"])
def test_no_token_is_written_and_a_renewed_one_changes_nothing(options):
    results = [launch("OLD", *options, code=75), launch("NEW", code=1, FAIL="1")]
    seen = Path("seen").read_text()
    assert all(token(place, "NEW") in seen for place in ("argument", "config", "url"))
    results += [launch("NEW", code=0), *(cli(each, "train") for each in ("ls", "show", "logs"))]
    (run,) = json.loads(cli("ls", "--json").out)
    # Not `changed`. Nor `exact`, since only its name says that the client's token is no data.
    assert (run["name"], run["verdict"], run["step"]) == ("train", "unchecked", 4)
    assert "name of a credential: client.access_token." in results[0].err
    assert not [each for each in results if "DUMMY" in each.out + each.err]
    stored = files_in("runs") | files_in("mirror")
    assert not [path for path, data in stored.items() if b"DUMMY" in data + bytes(path)]


def test_hydras_own_copy_of_the_configuration_in_the_run_has_none_either():
    write("train.py", SCRIPT)
    write(".env", "MY_API_KEY=x")
    write("config.yaml", json.dumps({"api_key": token("config"), "hf_token": None}))
    cli("launch", "train.py", "--", f"hf_token={token('a')}", env={"HF_TOKEN": "x"}, code=75)
    assert list(Path("runs/train/hydra").rglob("overrides.yaml"))
    assert not [path for path, data in files_in("runs").items() if b"DUMMY" in data]


def test_a_resume_asks_for_the_token_that_it_does_not_store():
    write("experiments/e.yaml", "{steps: 1, hf_token: null}")
    write(
        "experiments/e.py",
        """
        def main(run):
            for _ in run.steps(until=run.hparams.steps):
                open("seen", "w").write(run.hparams.hf_token)
    """,
    )
    cli("launch", "e", f"hf_token={token('first')}")
    assert "HF_TOKEN" in refused("resume", "e_seed0", "steps=2")
    cli("resume", "e_seed0", env={"HF_TOKEN": token("second")})
    assert (Path("seen").read_text(), Run("runs/e_seed0").step) == (token("second"), 2)


@pytest.mark.parametrize(
    "word",
    [
        "--pad-token=<|finetune_right_pad_id|>",
        "--mask-token=SPECIAL_MASK_TOKEN_1",
        "--use_cls_token=true",
        "--max-new-token=100",
        "--commit=0123456789abcdef0123456789abcdef",
        "--token-file=/a/long/path/to/the/token",
        "https://example.invalid:8080/a@b?page=12345678",
    ],
)
def test_what_only_sounds_like_one_stays(word):
    assert credentials.hide_arguments([word]) == [word]
