"""A wrong call gets one message that names the cause, exit status 2, and no traceback of ours."""

from pathlib import Path

import pytest

TOY = "toys.sound:Minimal"
HEAD = "from toys.sound import *\n"


def assert_refused(run, *fragments):
    output = run.stdout + run.stderr
    assert run.status == 2, output
    assert output.count(fragments[0]) == 1, output
    assert all(fragment in output for fragment in fragments), output
    assert "Traceback" not in output
    assert "/mlconform/" not in output


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        (["timmm"], ["Unknown target 'timmm'", "Did you mean 'timm'"]),
        ([""], ["Unknown target ''"]),
        (["adapter.py"], ["names no attribute", "file.py:attribute"]),
        (["absent.py:Adapter"], ["no file 'absent.py'"]),
        (["absent_module:Adapter"], ["module 'absent_module'", "install"]),
        (["toys.sound:Minimul"], ["Unknown attribute 'Minimul'", "Did you mean 'Minimal'"]),
        (["toys.sound:rounded"], ["rounded is not an adapter", "Subclass"]),
        ([TOY, "--requirement=EMA-99"], ["Unknown requirement 'EMA-99'", "EMA-01 to EMA-40"]),
        ([TOY, "--component=emma"], ["Unknown component 'emma'", "Did you mean 'ema'"]),
        ([TOY, "--device=cuda"], ["Unknown device 'cuda'", "cpu, gpu, tpu"]),
        ([TOY, "--device=gpu"], ["on the gpu", "does not declare it"]),
        ([TOY, "--require-capability=swop"], ["Unknown capability 'swop'", "'swap'"]),
        ([TOY, "--require-capability=swap"], ["required capability 'swap'"]),
        (["--durations", TOY], ["--durations is 'toys.sound:Minimal'", "number of cases"]),
        ([TOY, "--timeout=0"], ["timeout is '0'", "above 0"]),
        ([TOY, "--timeout=soon"], ["timeout is 'soon'"]),
        ([TOY, "-n", "many"], ["-n is 'many'"]),
        ([TOY, "--known-failures=absent.toml"], ["'absent.toml'", "No such file"]),
        ([TOY, "--requirement=EMA-24"], ["No check executed", "does not declare 'swap'"]),
    ],
)
def test_a_wrong_call(project, arguments, fragments):
    assert_refused(project.mlconform("run", *arguments), *fragments)


def test_explaining_an_unknown_id(project):
    assert_refused(project.mlconform("explain", "EMA-99"), "Unknown requirement 'EMA-99'")


@pytest.mark.parametrize(
    ("option", "fragment"),
    [("--mlconform-target=timmm", "Unknown target"), ("--mlconform-device=x", "Unknown device")],
)
def test_a_wrong_call_under_pytest(project, option, fragment):
    assert_refused(project.pytest("--pyargs", "mlconform.contracts", option), fragment)


@pytest.mark.parametrize(
    ("path", "fragment"),
    [
        ("absent/report.json", "there is no folder"),
        ("file/report.json", "there is no folder"),
        (".", "it is a folder"),
        ("/proc/report.json", "Choose another path"),
        ("known.toml", "it is the known-failures file"),
    ],
)
def test_a_report_path_is_tried_before_the_target_is_loaded(project, path, fragment):
    project.write("file", "")
    project.write("known.toml", "")
    project.write("adapter.py", HEAD + "open('loaded', 'w')")

    run = project.mlconform(
        "run", "adapter.py:Minimal", "--known-failures=known.toml", "--json", path
    )

    assert_refused(run, "Cannot write the report", fragment)
    assert not (project.folder / "loaded").exists()


def test_a_fault_of_the_suite_is_not_taken_for_a_broken_requirement(project):
    code = "import mlconform.cli as c; c.run.conclude = None; raise SystemExit(c.main())"

    run = project.python("-c", code, "run", TOY, "--requirement=EMA-31")

    assert (run.status, "The suite broke" in run.stderr) == (2, True)


def test_a_full_disk_is_not_taken_for_a_broken_requirement(project):
    with Path("/dev/full").open("w") as full:
        process = project.start("-m", "mlconform", "run", TOY, "--requirement=EMA-31", stdout=full)
        run = project.finish(process)

    assert (run.status, run.stderr) == (2, ".\nmlconform: [Errno 28] No space left on device\n")


@pytest.mark.parametrize("is_xdist", [False, True], ids=["run", "xdist"])
def test_an_adapter_that_does_not_import(project, is_xdist):
    project.write("adapter.py", "x = 1\ny = x / 0")

    target = "adapter.py:Adapter"
    run = project.pytest_contracts(target, "-n2", "-q") if is_xdist else project.run(target)

    assert_refused(run, "does not import", "adapter.py:2", "ZeroDivisionError")


@pytest.mark.parametrize(
    ("source", "fragments"),
    [
        ("def broken(:", ["does not import", "SyntaxError", "line 2"]),
        ("import sys; sys.exit(3)", ["does not import", "SystemExit: 3"]),
        ("import os; os.abort()", ["does not import", "SIGABRT", 'adapter.py", line 2']),
        ("import absent_framework.hooks", ["module 'absent_framework'", "install"]),
        ("import json.absent", ["does not import", "No module named 'json.absent'"]),
        ("class A(EmaAdapter): pass", ["A lacks average(), model()"]),
        ("class A(Minimal): capabilities = ['loop']", ["A lacks train()", "'loop'"]),
        ("class A(Minimal): capabilities = ['stat']", ["capability 'stat'", "mean 'state'"]),
        ("class A(Minimal): capabilities = 'state'", ["`capabilities` is 'state'", "tuple"]),
        ("class A(Minimal): devices = ['cuda']", ["Unknown device 'cuda'"]),
        ("class A(Minimal): packages = ['']", ["`packages` is ['']", "tuple of names"]),
        ("class A(Full):\n def train(self): pass", ["Define it as train(self, job)"]),
        ("A = [Minimal, Full]", ["two adapters for ema"]),
    ],
)
def test_an_unusable_adapter(project, source, fragments):
    project.write("adapter.py", HEAD + source)

    assert_refused(project.run("adapter.py:A"), *fragments)


@pytest.mark.parametrize(
    ("source", "fragments"),
    [
        (
            "class B(Average): pass\nclass A(Minimal): average_class = B",
            ["B lacks devices(), read(), update()"],
        ),
        ("class A(Minimal): capabilities = ['jump']", ["ToyAverage lacks jump()"]),
        ("class A(Minimal):\n def average(self, *_): pass", ["average() returned None"]),
        ("class A(Minimal):\n def average(self, *_): 1 / 0", ["ZeroDivisionError", "adapter.py"]),
        ("class A(Minimal):\n def average(self, *_): __import__('os').abort()", ["SIGABRT"]),
        ("ToyAverage.read = lambda self: [1]\nA = Minimal", ["is a list", "dict"]),
        ("ToyAverage.read = lambda self: {'w': [1]}\nA = Minimal", ["'w' in", "NumPy array"]),
        ("ToyAverage.read = lambda self: {'0': np.ones(1)}\nA = Minimal", ["the names ['0']"]),
        ("ToyAverage.save = lambda self: 0\nA = Full", ["Define it as save(self, folder)"]),
        ("ToyModel.devices = lambda _: 'cpu'\nA = Minimal", ["devices() returned is 'cpu'"]),
        ("ToyModel.write = lambda *_: None\nA = Minimal", ["does not hold what it was given"]),
        ("ToyModel.devices = lambda _: ['gpu']\nA = Minimal", ["was asked for the cpu"]),
        ("class A(Minimal):\n def decay_at(self, *_): return 1.5", ["is 1.5", "from 0 to 1"]),
        ("class A(Minimal):\n def decay_at(self, *_): return None", ["calls in a row"]),
        ("class A(Minimal):\n def decay_at(self, t, s): return s.decay**2", ["tends to 0.25"]),
        ("class A(Minimal): conventions = Conventions(start=None)", ["must be a copy"]),
        ("class A(Minimal): conventions = Conventions(frozen='x')", ["conventions.frozen"]),
        ("class A(Minimal): capabilities = ['buffers']", ["capability 'buffers' exactly if"]),
    ],
)
def test_a_failed_smoke_call_is_one_error(project, source, fragments):
    project.write("adapter.py", HEAD + source)

    run = project.run("adapter.py:A")

    assert_refused(run, *fragments)
    assert run.having("error") == {"EMA-01"}
    assert not run.having("passed", "failed", "crashed")
    assert run.verdicts == {"cpu": "incomplete"}


def test_the_pipeline_runs_without_any_framework(project):
    hide = "import sys\nsys.modules.update(torch=None, tensorflow=None, mindspore=None)"
    project.write("hidden/sitecustomize.py", hide)
    project.environment["PYTHONPATH"] += f":{project.folder / 'hidden'}"

    assert_refused(
        project.run(), "needs torch", "out with: --component collector --component pipeline"
    )
    assert project.run("--component=pipeline", "--requirement=PIPE-17").status == 0


@pytest.mark.framework("torch")
def test_a_missing_framework_names_what_to_install(project):
    # The import system takes None for a module that is not there.
    project.write("hidden/sitecustomize.py", "import sys\nsys.modules['timm'] = None")
    project.environment["PYTHONPATH"] += f":{project.folder / 'hidden'}"

    assert_refused(project.run("timm"), "needs timm", "pip install timm")
    assert "needs timm: pip install timm" in project.mlconform("list").stdout
