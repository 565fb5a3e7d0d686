"""Looking at a frame must not touch the dict that `locals()` has given the program."""

from types import SimpleNamespace

from tests.state.resuming import each, resumes_exactly


def as_a_configuration(run, tick):
    rate, seen = 0.1, []
    config = locals()
    for _ in run.steps(until=5):
        rate /= 2
        seen.append(config["rate"])
        tick()
    return seen, rate, sorted(config)


def without_some_keys(run, tick):
    width, seen = 1, []
    config = locals()
    del config["run"], config["tick"]
    config["width"] = 5
    for _ in run.steps(until=5):
        seen.append((width, config["width"], "run" in config))
        tick()
    return seen


reward = "a global of the same name"


def collect(callback, reward):
    callback.locals.update(locals())


def with_another_functions_variables(run, tick):
    callback, seen = SimpleNamespace(), []
    callback.locals = locals()
    for step in run.steps(until=5):
        seen.append((callback.locals.get("reward"), reward))
        collect(callback, 2 * step)
        tick()
    return seen


@each(as_a_configuration, without_some_keys, with_another_functions_variables)
def test_the_dict_is_as_plain_python_leaves_it(training):
    resumes_exactly(training)
