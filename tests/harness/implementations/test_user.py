"""Tests how a user's function is loaded, and how its signature is interpreted."""

import pickle
import sys
import threading
from functools import partial

import numpy as np
import pytest

import softwarp
from softwarp.system import driver
from softwarp_harness.cases.loading import load_function, serialize_function
from softwarp_harness.implementations import user
from softwarp_harness.options import parse_params

KERNEL = "from numba import cuda\nimport numpy as np\n@cuda.jit\ndef kernel(x, y): pass\n"


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_load_implementation_imports_a_sibling_of_a_file_in_the_home_directory(home_directory):
    (work_directory := home_directory / "my: work").mkdir()
    (work_directory / "my_sibling.py").write_text("import numpy\ndef double(x): return numpy.add(x, x)")
    (work_directory / "json.py").write_text(
        "import my_sibling\ndef f(x): return my_sibling.double(x)\nassert __name__ != '__main__'"
    )
    implementation = pickle.loads(pickle.dumps(user.load_implementation("~/my: work/json.py:f")))
    assert implementation.get_function("relu")(2) == 4
    assert hasattr(sys.modules["json"], "dumps")


def test_load_implementation_imports_a_module_of_a_package(home_directory):
    (home_directory / "my_package").mkdir()
    (home_directory / "my_package/one.py").write_text("ONE = 1")
    (home_directory / "my_package/ops.py").write_text("from .one import ONE\ndef f(x): return x + ONE")
    assert user.load_implementation("my_package.ops:f").get_function("relu")(2) == 3


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        ("", "mine.py", "as FILE.py:NAME"),
        ("", "yours.py:f", "there is no file yours.py"),
        ("", "yours.ops:f", "yours.ops could not be imported: ModuleNotFoundError"),
        ("import os\ndef g(x): pass", "mine.py:f", "mine.py has no function 'f': it has g$"),
        ("def f(x:", "mine.py:f", r"could not be imported: SyntaxError: .*line 1"),
        ("raise SystemExit(3)", "mine.py:f", "could not be imported: SystemExit: 3"),
        ("f = 1", "mine.py:f", "must be a function: got int"),
        (KERNEL, "mine.py:kernel", "is a kernel: expected a Python function that launches it"),
    ],
)
def test_load_implementation_rejects_an_invalid_source(home_directory, source, text, message):
    (home_directory / "mine.py").write_text(source)
    with pytest.raises(ValueError, match=message):
        user.load_implementation(text)


@pytest.mark.parametrize(
    ("annotation", "library"),
    [("'torch.Tensor'", "torch"), ("np.ndarray", "numpy"), ("'np.ndarray | cp.ndarray'", None), ("object", None)],
)
def test_load_implementation_uses_the_annotation_unless_arrays_is_set(home_directory, annotation, library):
    (home_directory / "mine.py").write_text(f"import numpy as np\ndef f(x: {annotation}): return np.exp(x)")
    assert user.load_implementation("mine.py:f").library == library
    assert user.load_implementation("mine.py:f", "Triton").library == "torch"


def test_load_implementation_uses_the_name_of_a_callable():
    assert user.load_implementation(softwarp.softmax).name == "softmax"
    assert user.load_implementation(partial(np.maximum, 0)).name == "maximum"


@pytest.mark.skipif(not driver.is_simulating(), reason="there is a GPU")
def test_load_implementation_rejects_cupy_in_the_simulator():
    with pytest.raises(ValueError, match="uses CuPy, which needs a GPU or the emulator"):
        user.load_implementation(np.exp, "cupy")


def test_load_variants_passes_each_function_only_its_own_keywords():
    def return_params(x, block=0, tile=None):
        return block, tile

    def return_input(x):
        return x

    params = parse_params(["block=64, 128,64", "tile=(2, 4),rows"])
    variants = user.load_variants([return_params, return_input], params=params)
    assert [variant.name for variant in variants[::2]] == [
        "return_params[block=64,tile=(2, 4)]",
        "return_params[block=128,tile=(2, 4)]",
        "return_input",
    ]
    assert [variant.get_function("")(0) for variant in variants] == [
        (64, (2, 4)),
        (64, "rows"),
        (128, (2, 4)),
        (128, "rows"),
        0,
    ]
    with pytest.raises(ValueError, match="'block', which is not a keyword of return_input"):
        user.load_variants([return_input], params=params)


def test_serialize_function_preserves_the_source_file_and_ufuncs():
    erf = pytest.importorskip("scipy.special").erf
    pickled_function = serialize_function(lambda x: erf(x))
    assert b"main__" not in pickled_function.pickled
    assert (load_function(pickled_function)(np.inf), load_function(pickled_function).__code__.co_filename) == (
        1,
        __file__,
    )
    with pytest.raises(ValueError, match="<lambda> cannot be pickled"):
        serialize_function(lambda x, lock=threading.Lock(): x)  # noqa: B008


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[1,2],[3,4]", [[1, 2], [3, 4]]),
        ("((1,2),(3,4)), (5,)", [((1, 2), (3, 4)), (5,)]),
        ("{'m':1,'n':2},None", [{"m": 1, "n": 2}, None]),
        ("'a,b',\"c=]\"", ["a,b", "c=]"]),
    ],
)
def test_parse_params_splits_only_outside_brackets_and_quotes(text, expected):
    assert parse_params([f"tile={text}"]) == {"tile": expected}


@pytest.mark.parametrize(("text", "message"), [("[1,2", "closing ']'"), ("1,2)", "unmatched"), ("[1,2)", "unmatched")])
def test_parse_params_rejects_unbalanced_brackets(text, message):
    with pytest.raises(ValueError, match=message):
        parse_params([f"tile={text}"])
