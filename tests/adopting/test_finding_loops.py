"""Which loops are taken for training, in code of several files."""

import ast
import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from runmgr.adopting.outline import Outline
from runmgr.adopting.survey import Survey
from runmgr.usercode import is_users_file
from tests.adopting.beside_python import TORCH, assert_same_bits, lay_out
from tests.support import write

ENGINE = """
class Base:
    def fit(self):
        for batch in self.data:  # steps
            self.learn(batch)

class Agent:
    def update(self, batch):
        self.loss(batch).backward()
        self.optimizer.step()

def run(batch):
    batch.backward()

def make_step():
    def train_step(batch):
        batch.backward()
    return train_step
"""
# Each loop says what it is. One that `perhaps` trains enters no run before there is an optimizer.
PROGRAMS = {
    "a function under another name": {
        "train.py": """
            import engine, helpers
            from helpers import go as once
            for batch in data: once(batch)  # steps
            for batch in data: engine.run(batch)  # steps
            for batch in data: helpers.go(batch)  # steps
        """,
        "helpers.py": "from engine import run as go",
    },
    "a library's function with the name of one that trains": {
        "train.py": """
            import engine, subprocess
            for command in commands: subprocess.run(command)
        """
    },
    "variables with the names of functions": {
        "train.py": """
            import engine
            def one(): return (x := engine.run)
            def other():
                x = engine.run
                for batch in data: x(batch)  # steps
            def third(run, x, backward):
                for name in names: print(run, x, backward)
        """
    },
    "a function that is passed or returned": {
        "train.py": """
            from engine import make_step
            train_step = make_step()
            for batch in data: train_step(batch)  # steps perhaps
            class Loop:
                def __init__(self, run): self.run = run
                def all(self):
                    for batch in data: self.run(batch)  # steps perhaps
        """
    },
    "a subclass's method, two files away": {
        "train.py": """
            from middle import Middle
            class Mine(Middle):
                def learn(self, batch): batch.backward()
            for epoch in range(3): Mine().fit()  # epochs
        """,
        "middle.py": "import engine\nclass Middle(engine.Base): pass",
    },
    "an unrelated class's own method": {
        "train.py": """
            from engine import Agent
            class Meter:
                def update(self, value): pass
                def add(self, values):
                    for value in values: self.update(value)
        """
    },
    "an object's method": {
        "train.py": """
            import loops
            from engine import Agent
            for batch in data: agent.update(batch)  # steps
        """,
        "loops.py": "for batch in data: agent.update(batch)  # steps perhaps",
    },
    "the body of a class": {
        "train.py": """
            class Script:
                def learn(self, batch): batch.backward()
                again = learn
                def all(self):
                    for batch in data: self.again(batch)  # steps
                for batch in batches: batch.backward()  # steps
        """
    },
    "a name in a text": {
        "train.py": """
            '''It's run() below.'''
            from engine import run as go
            for batch in data: print("#", 'it\\'s'), go(batch)  # steps
            for batch in data: print("go(batch)")
        """
    },
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_loop_is_what_its_comment_says(name):
    files = {"engine.py": ENGINE if "subclass" in name else ENGINE.replace("# steps", "")}
    for file, text in (files | PROGRAMS[name]).items():
        write(file, text)
    survey, said, found = Survey(Path("train.py").absolute()), {}, {}
    for file in Path.cwd().glob("*.py"):
        source = file.read_bytes()
        for loop, code in Outline(ast.parse(source), file).loops.items():
            line = source.decode().splitlines()[loop.lineno - 1]
            said[line], found[line] = line.partition("  # ")[2], ""
            if survey.trains(code) and survey.may_train(source):
                found[line] = "epochs" if survey.has_steps(code) else "steps"
                found[line] += "" if survey.surely_trains(code) else " perhaps"
    assert said and found == said


def test_a_loop_of_the_set_up_that_calls_a_dicts_update_is_left_alone():
    script = """
        from registry import SIZES
        from engine import Agent
        from loops import fit
        seed()
        agent = Agent()
        agent.model = nn.Linear(4, SIZES["large"])
        agent.optimizer = torch.optim.Adam(agent.model.parameters())
        agent.loss = lambda batch: (tick(), agent.model(batch).square().mean())[1]
        fit(agent, torch.randn(14, 4))
        finish(agent.model)
    """
    registry = "SIZES = {}\nfor name in ('small', 'large'):\n    SIZES.update({name: len(name)})"
    loops = "def fit(agent, data):\n    for batch in data:\n        agent.update(batch)"
    lay_out(script, **{"engine.py": ENGINE, "registry.py": registry, "loops.py": loops})
    assert ": steps at loops.py:2;" in assert_same_bits(imported=TORCH)


EDITABLE = {
    "lightning": """
        import lightning

        class Fit(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = network()

            def training_step(self, batch):
                tick()
                return (self.net(batch[0]) - batch[1]).square().mean()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        seed()
        trainer = lightning.Trainer(max_epochs=4, logger=False, enable_checkpointing=False)
        trainer.fit(model := Fit(), DataLoader(Noisy(), 4, shuffle=True))
        finish(model, lightning.__file__.count("-packages"))
    """,
    "stable_baselines3": """
        import stable_baselines3

        seed()
        sizes = dict(n_steps=8, batch_size=4, n_epochs=2)
        agent = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", **sizes)
        agent.policy.optimizer.register_step_post_hook(lambda *_: tick())
        agent.env.seed(1)
        agent.learn(40)
        finish(agent.policy, stable_baselines3.__file__.count("-packages"))
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("package", EDITABLE)
def test_a_whole_framework_among_the_users_files(package):
    lay_out(EDITABLE[package])
    for folder in ("plain", "ours"):
        shutil.copytree(
            Path(importlib.util.find_spec(package).origin).parent, f"{folder}/{package}"
        )
    assert_same_bits(imported=TORCH)
    assert ", 0], " in Path("ours/result").read_text()


def test_what_pip_has_installed_beside_the_users_files_is_a_library(monkeypatch):
    write("theirs-1.0.dist-info/RECORD", "theirs/a.py,sha256=1,2\nsix.py,,\n")
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    files = "theirs/a.py", "six.py", "theirs_too/a.py", "train.py"
    assert [is_users_file(str(Path.cwd() / each)) for each in files] == [False, False, True, True]
