"""A signal to the whole job, as Slurm and terminals send it, reaches the script's children too."""

import json
from pathlib import Path

import pytest

from tests.adopting.beside_python import (
    ON_TWO_RANKS,
    TORCH,
    assert_same_bits,
    lay_out,
    plain,
    record,
    runmgr,
)

SCRIPT = """
import concurrent.futures, math, multiprocessing, subprocess

def serve(pipe):
    while True:
        pipe.send(math.sqrt(pipe.recv()))

def ask_once(step):
    with multiprocessing.Pool(1) as pool:
        waiting = pool.apply_async(math.sqrt, [step])
        tick()
        return waiting.get()

if __name__ == "__main__":
    seed()
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    {start}
    for step in range(9):
        {ask}
        optimizer.zero_grad()
        model(torch.tensor([x])).square().sum().backward()
        optimizer.step()
    {end}
    finish(model)
"""
POOL = "waiting = pool.apply_async(math.sqrt, [step]); tick(); x = waiting.get()"
ACTOR = (
    "pipe, other = multiprocessing.Pipe(); "
    "(child := multiprocessing.get_context('{}').Process(target=serve, args=[other])).start()"
)
SUBMIT = "tick(); x = pool.submit(math.sqrt, step).result()"
ASK = "pipe.send(step); tick(); x = pipe.recv()"
CHILDREN = {
    "a pool": ("pool = multiprocessing.Pool(2)", POOL, "pool.terminate()"),
    "a pool for each step": ("pass", "x = ask_once(step)", "pass"),
    "an executor": ("pool = concurrent.futures.ProcessPoolExecutor(1)", SUBMIT, "pass"),
    "an executor with a fork server": (
        "how = multiprocessing.get_context('forkserver'); "
        "pool = concurrent.futures.ProcessPoolExecutor(1, how)",
        SUBMIT,
        "pass",
    ),
    "a process": (ACTOR.format("fork"), ASK, "os.kill(child.pid, signal.SIGTERM); child.join()"),
    "a spawned process": (ACTOR.format("spawn"), ASK, "child.terminate(); child.join()"),
    "one from a fork server": (ACTOR.format("forkserver"), ASK, "child.terminate(); child.join()"),
}


@pytest.mark.parametrize("name", CHILDREN)
def test_the_step_ends_and_is_saved(name):
    lay_out(SCRIPT.format(**dict(zip(("start", "ask", "end"), CHILDREN[name], strict=True))))
    is_forked = "get_context" not in CHILDREN[name][0] or name == "a process"
    options = ["runmgr.untracked=[pipe]"]  # The child keeps no state.
    said = assert_same_bits(stops=["SIGTERM 5"], options=options, imported=TORCH * is_forked)
    assert "resuming at step 5" in said


def test_environments_in_other_processes_are_saved_but_not_called_exact():
    start = "import gymnasium; envs = gymnasium.make_vec('CartPole-v1', 2, 'async'); envs.reset()"
    lay_out(
        SCRIPT.format(start=start, ask="tick(); x = float(envs.step([0, 1])[1][0])", end="pass")
    )
    command = "launch", "train.py", "--name=job"
    said = runmgr(*command, stop="SIGTERM 5", codes=(75,), imported=TORCH)
    assert "cannot look into envs.parent_pipes[0]" in said
    assert "resuming at step 5" in runmgr(*command, imported=TORCH)
    assert record().attempts[-1].verdict == "unchecked"


def test_a_step_that_fails_since_the_signal_has_ended_its_helper_is_a_stop():
    start = "cat = subprocess.Popen(['cat'], stdin=-1, stdout=-1, text=True, bufsize=1)"
    ask = "tick(); print(step, file=cat.stdin); x = float(cat.stdout.readline())"
    lay_out(SCRIPT.format(start=start, ask=ask, end="pass"))
    said = assert_same_bits(stops=["SIGTERM 5"], options=["runmgr.untracked=[cat]"], imported=TORCH)
    assert "That came after SIGTERM" in said
    assert "resuming at step 3" in said
    assert record().attempts[0].ending == "stopped"


SCORES = {
    "run": "subprocess.run(command, shell=True).returncode",
    "system": "os.system(command)",
    "in a thread": "threads.submit(subprocess.call, command, shell=True).result()",
}


@pytest.mark.parametrize("score", SCORES.values(), ids=SCORES)
def test_a_step_that_takes_its_programs_death_for_a_result_is_not_saved(score):
    start = "threads = concurrent.futures.ThreadPoolExecutor(1)"
    command = "'kill -TERM 0; sleep 9' if step == 4 and os.environ['STOP'] else 'exit 3'"
    lay_out(SCRIPT.format(start=start, ask=f"command = {command}; x = float({score})", end="pass"))
    said = assert_same_bits(stops=["SIGTERM 0"], imported=TORCH)
    assert "This step is not saved" in said
    assert record().attempts[0].ending == "stopped"


def test_a_child_that_the_script_signals_runs_its_own_handler():
    lay_out("""
        import multiprocessing

        def wait(is_ready):
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
            is_ready.set()
            time.sleep(60)

        is_ready = multiprocessing.Event()
        (child := multiprocessing.Process(target=wait, args=[is_ready])).start()
        is_ready.wait(), child.terminate(), child.join()
        model = nn.Linear(1, 1)
        for step in range(2):
            model(torch.ones(1)).sum().backward()
        open("result", "w").write(str(child.exitcode))
        """)
    runmgr("launch", "train.py", imported=TORCH)
    assert Path("ours/result").read_text() == plain(imported=TORCH) == "7"


def test_one_that_the_signal_was_not_for_finishes_its_work():
    lay_out("""
        import multiprocessing

        def upload():
            time.sleep(2)
            open("uploaded", "w").write("true")

        model = nn.Linear(1, 1)
        for step in range(9):
            model(torch.ones(1)).sum().backward()
            step or multiprocessing.Process(target=upload).start()
            tick(os.getpid())
        """)
    runmgr("launch", "train.py", stop="SIGTERM 1", codes=(75,))
    assert json.loads(Path("ours/uploaded").read_text())


def test_no_rank_saves_a_step_whose_program_died_on_one_of_them():
    start = (
        "serve_on_loopback(); torch.distributed.init_process_group('gloo'); "
        "model = nn.parallel.DistributedDataParallel(model)"
    )
    is_due = "step == 4 and os.environ['STOP'] and os.environ['RANK'] == '1'"
    ask = f"x = float(os.system('kill -TERM 0; sleep 9' if {is_due} else 'exit 3'))"
    lay_out(SCRIPT.format(start=start, ask=ask, end="pass"))
    said = assert_same_bits(stops=["SIGTERM 0"], options=["--nproc=2"], launcher=ON_TWO_RANKS)
    assert "This step is not saved" in said
