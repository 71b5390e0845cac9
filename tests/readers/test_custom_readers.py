"""A custom reader's local imports, and exporting a reader that was trained in a notebook."""

import importlib
import linecache
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
import torch

from tiny import add_dataset, fill_cache, make_random_items
from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest
from tsplat_readers.export import export_reader, pack_reader
from tsplat_readers.learner import TrainingConfig
from tsplat_readers.live import LiveDetector
from tsplat_readers.registry import METHODS, STANDARD_VARIANT, list_variants
from tsplat_readers.scorer import score_all
from tsplat_readers.serialization import pack_scorer, unpack_scorer
from tsplat_readers.trainer import fit

SHAPE = {"n_layers": 4, "width": 8}
READER = """
import numpy
from tsplat.tree import Selection
from tsplat_readers.learner import Learner
{header}

class Reader(Learner):
    def __init__(self, n_layers, width):
        super().__init__()
        self.needs = Selection("last", (1,))

    def get_value(self):
        {body}
"""
# The reader's module-level code, the body of `get_value`, and the other files. One of them holds `VALUE = 1`.
IMPORT_CASES = {
    "module": ("import lab", "return lab.VALUE", {"lab.py": "VALUE = 1"}),
    "in function": ("", "from lab import VALUE; return VALUE", {"lab.py": "VALUE = 1"}),
    "transitive": (
        "import lab",
        "return lab.get_value()",
        {"lab.py": "def get_value():\n import lab_base\n return lab_base.VALUE", "lab_base.py": "VALUE = 1"},
    ),
    "package": (
        "import lab.layers.head as head",
        "return head.base.VALUE",
        {
            "lab/__init__.py": "",
            "lab/layers/__init__.py": "",
            "lab/layers/head.py": "from .. import base",
            "lab/base.py": "VALUE = 1",
        },
    ),
    "namespace package": ("import lab.a.b", "return lab.a.b.VALUE", {"lab/a/b.py": "VALUE = 1"}),
    "star": (
        "from lab import *",
        "return base.VALUE",
        {"lab/__init__.py": "__all__ = ['base']", "lab/base.py": "VALUE = 1"},
    ),
    "relative": ("from . import lab", "return lab.VALUE", {"lab.py": "VALUE = 1"}),
    "circular": (
        "import lab",
        "return lab.lab_base.lab.VALUE",
        {"lab.py": "import lab_base\nVALUE = 1", "lab_base.py": "import lab"},
    ),
    "import_module": ("import importlib.util", "return importlib.import_module('lab').VALUE", {"lab.py": "VALUE = 1"}),
    "dataclass": (
        "from lab import Config",
        "return Config().VALUE",
        {"lab.py": "import dataclasses\nVALUE = 1\n@dataclasses.dataclass\nclass Config:\n VALUE: 'int' = VALUE"},
    ),
}


@pytest.fixture(autouse=True)
def restore_import_state(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("lab", "lab_base")]:
        del sys.modules[name]


def write_files(directory, sources):
    for name, source in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)
    importlib.invalidate_caches()


def read_config(directory, header="", body="pass"):
    write_files(directory, {"reader.py": READER.format(header=header, body=body)})
    ((_, _, config),) = list_variants(f"{directory}/reader.py:Reader")
    return config.fill_defaults()


@pytest.mark.parametrize("case", IMPORT_CASES)
def test_a_detector_runs_the_modules_that_it_was_trained_with(tmp_path, case):
    header, body, sources = IMPORT_CASES[case]
    write_files(tmp_path, sources)
    original_config = read_config(tmp_path, header, body)
    files = pack_scorer(original_config.build(**SHAPE), original_config, SHAPE)
    assert unpack_scorer(files, trust_code=True).get_value() == 1
    assert "lab" not in sys.modules

    write_files(tmp_path, {name: source.replace("VALUE = 1", "VALUE = 2") for name, source in sources.items()})
    sys.path.insert(0, str(tmp_path))
    imported_module = importlib.import_module("lab")
    edited_config = read_config(tmp_path, header, body)
    assert edited_config.settings["source"] == original_config.settings["source"]
    assert edited_config.code_digest != original_config.code_digest
    readers = [unpack_scorer(files, trust_code=True), edited_config.build(**SHAPE)]
    assert [reader.get_value() for reader in readers] == [1, 2]
    assert sys.modules["lab"] is imported_module


@pytest.mark.parametrize("reader_extends_path", [False, True])
def test_modules_elsewhere_on_the_path_are_stored(tmp_path, reader_extends_path):
    library_directory = tmp_path / "library"
    write_files(library_directory, {"lab.py": "VALUE = 1"})
    if not reader_extends_path:
        sys.path.append(str(library_directory))
    header = (
        f"import sys; sys.path.append({str(library_directory)!r})\nimport lab" if reader_extends_path else "import lab"
    )
    config = read_config(tmp_path / "project", header, "return lab.VALUE")
    write_files(library_directory, {"lab.py": "VALUE = 2"})
    assert config.settings["modules"] == {"lab.py": "VALUE = 1"}
    assert config.build(**SHAPE).get_value() == 1


def test_a_reader_without_local_imports_keeps_its_format_1_settings(tmp_path):
    installed_files = {"lab.py": "", "lab-1.dist-info/RECORD": "lab.py,,\n"}
    write_files(tmp_path / "target", installed_files)
    sys.path.append(str(tmp_path / "target"))
    write_files(tmp_path, {"unused.py": "", "scipy/notes.txt": ""})
    config = read_config(tmp_path, "import json, lab, scipy.special, torch", "import not_installed")
    source = (tmp_path / "reader.py").read_text()
    assert config.settings == {"name": "Reader", "source": source}
    assert config.code_digest == compute_digest(source)
    assert METHODS["probe"][STANDARD_VARIANT].code_digest is None


def test_local_code_that_cannot_be_stored_is_an_error(tmp_path):
    write_files(tmp_path, {"lab.py": "def broken(:", f"lab_base{EXTENSION_SUFFIXES[0]}": ""})
    with pytest.raises(TsplatError, match=r"SyntaxError.*lab\.py"):
        read_config(tmp_path, "import lab").build(**SHAPE)
    with pytest.raises(TsplatError, match=r"lab_base.*not Python source"):
        read_config(tmp_path, "import lab_base")
    sys.path.append(str(tmp_path))
    reader = read_config(tmp_path, "from importlib import import_module", "import_module('l' + 'ab')").build(**SHAPE)
    with pytest.raises(TsplatError, match="Add `import lab`"):
        reader.get_value()


CELLS = (
    """
import torch
from torch import nn
from torch.nn import functional as F
from tsplat.tree import Selection
from tsplat_readers.learner import Learner
LAYERS = (1, 2)
batch = torch.zeros(3)

@torch.no_grad()
def pool_layers(states):
    return F.normalize(states, dim=-1).mean(1)
""",
    """
class Reader(Learner):
    def __init__(self, n_layers, width, gain=1):
        super().__init__()
        self.needs, self.gain = Selection("last", LAYERS), gain
        self.head = nn.Linear(width, 1)

    def forward(self, batch):
        return self.gain * self.head(pool_layers(batch.last(LAYERS)))[:, 0]
""",
)


def run_cells(monkeypatch, cells, register_source=True):
    """Run `cells` as IPython does, in `__main__` with their text only in `linecache`, and return the namespace."""
    namespace = {"__name__": "__main__"}
    for index, cell in enumerate(cells):
        filename = f"<cell-{index}>"
        if register_source:
            monkeypatch.setitem(linecache.cache, filename, (len(cell), None, cell.splitlines(True), filename))
        exec(compile(cell, filename, "exec"), namespace)
    return namespace


@pytest.fixture(scope="module")
def train(module_tsplat, llama):
    add_dataset(module_tsplat.workspace, "mine", train=make_random_items(20, 1), test=make_random_items(4, 2))
    fill_cache(module_tsplat.workspace, llama, "mine", prompt="qa")
    return module_tsplat.workspace.activations(llama, "mine", "train")


@pytest.mark.parametrize("origin", ["notebook", "module", "built-in"])
def test_a_fitted_reader_is_exported_with_its_scores(train, tmp_path, monkeypatch, origin):
    shape = (train.settings.n_layers, train.settings.width)
    write_files(tmp_path, {"lab.py": "".join(CELLS)})
    sys.path.append(str(tmp_path))
    constructors = {
        "notebook": run_cells(monkeypatch, CELLS)["Reader"],
        "module": importlib.import_module("lab").Reader,
        "built-in": METHODS["motion+direction"][STANDARD_VARIANT].build,
    }
    reader = fit(constructors[origin](*shape), train, train, TrainingConfig(epochs=1))
    export_reader(reader, train, tmp_path / "detector")
    (tmp_path / "lab.py").unlink()
    del sys.modules["lab"]

    detector = LiveDetector.load(tmp_path / "detector", trust_code=origin != "built-in")
    actual = [score for item in train.items for score in detector.score(item.context, item.candidates)]
    assert actual == pytest.approx(score_all([reader], train)[0], abs=2e-3)
    with pytest.raises(TsplatError, match="not empty"):
        export_reader(constructors["built-in"](*shape), train, tmp_path / "detector")


def test_a_reader_that_cannot_be_rebuilt_is_not_exported(train, monkeypatch):
    shape = (train.settings.n_layers, train.settings.width)
    with pytest.raises(TsplatError, match="source of Reader is not available"):
        pack_reader(run_cells(monkeypatch, CELLS, register_source=False)["Reader"](*shape), train)
    namespace = run_cells(monkeypatch, CELLS)
    with pytest.raises(TsplatError, match="does not reproduce"):
        pack_reader(namespace["Reader"](*shape, gain=2), train)
    reader = namespace["Reader"](*shape)
    namespace["LAYERS"] = torch.tensor([1, 2])
    with pytest.raises(TsplatError, match="global variable 'LAYERS'"):
        pack_reader(reader, train)
