import functools
import shutil

import pyarrow as pa
import pytest

import datakit
from datakit.shards.files import write_shard
from datakit.sources.corpus import Corpus
from tests import tokenizers as small
from tests.examples.editor.support import write_files
from tests.examples.support import GITHUB_TOKEN
from tests.outputs import command, edit_manifest, flip_a_bit, jsonl
from tests.runtime.running import snapshot

TEXTS = [small.CODE[: 500 * n] for n in range(12)]
SHARD = "train/data-00000.arrow"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    data = jsonl(folder / "d.jsonl", TEXTS)
    datakit.infill(data, out=folder / "out", tokenizer=small.folder("gpt2"), seq_len=200, rate=1, pack=True)
    return folder / "out"


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made, tmp_path / "out")


def edit_rows(out, change):
    """Rewrite the shard with a correct checksum, as a faulty writer would have."""
    table = pa.ipc.open_stream((out / SHARD).read_bytes()).read_all()
    rows = table.to_pylist()
    change(rows)
    shard = write_shard(str(out), SHARD, "train", table.schema, [pa.RecordBatch.from_pylist(rows, table.schema)])
    edit_manifest(out, lambda manifest: manifest["shards"][0].update(bytes=shard.bytes, checksum=shard.checksum))


def set_id(place, value):
    return lambda out: edit_rows(out, lambda rows: rows[0]["input_ids"].__setitem__(place, value))


DAMAGE = {
    "flipped byte": (lambda out: flip_a_bit(out / SHARD), f"{SHARD}: .*its checksum"),
    "truncated": (lambda out: (out / SHARD).write_bytes((out / SHARD).read_bytes()[:-8]), f"{SHARD}: .*has .* bytes"),
    "missing": (lambda out: (out / SHARD).unlink(), f"{SHARD}: this shard is missing"),
    "stray": (lambda out: shutil.copy(out / SHARD, out / "train/data-00009.arrow"), "data-00009.arrow: .* not list"),
    "stray list": (lambda out: (out / "documents/more.parquet").touch(), "more.parquet: .* not list"),
    "row index": (lambda out: flip_a_bit(next(out.glob("train/rows-*"))), r"rows-\w+.index: is damaged"),
    "id": (set_id(0, 5000), f"{SHARD}: it has the id 5000"),
    "sentinels": (set_id(-1, 7), f"{SHARD}: piece .* sentinels"),
    "lengths": (lambda out: edit_rows(out, lambda rows: rows[0]["input_ids"].pop()), f"{SHARD}: .*seq_lengths"),
    "lost row": (lambda out: edit_rows(out, list.pop), f"{SHARD}: it has .* unlike the manifest"),
    "long row": (lambda out: edit_manifest(out, lambda m: m.update(seq_len=150)), "longer than 150"),
    "sums": (lambda out: edit_manifest(out, lambda m: m["counts"]["tokens"].update(source=1)), "counts.tokens.source"),
    "drops": (lambda out: (out / "dropped.parquet").unlink(), "dropped.parquet: is missing"),
    "tokenizer": (
        lambda out: shutil.copy(f"{small.folder('llama3')}/tokenizer.json", out / "tokenizer"),
        "tokenizer: is not",
    ),
    "no manifest": (lambda out: (out / "manifest.json").unlink(), "no manifest.json"),
    "bad manifest": (lambda out: edit_manifest(out, lambda m: m.pop("counts")), "manifest.json: damaged"),
    "newer": (lambda out: edit_manifest(out, lambda m: m.update(format_version=2)), "Upgrade datakit"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_found_and_the_file_is_named(case, out):
    damage, message = DAMAGE[case]
    assert datakit.verify(out)["shards"] == 1
    damage(out)
    with pytest.raises(datakit.DatakitError, match=message):
        datakit.verify(out)


def test_only_the_sources_show_a_wrong_token(out):
    def change(rows):
        ids = rows[0]["input_ids"]
        ids[next(i for i in range(len(ids)) if 0 < ids[i] < 900)] = 0

    edit_rows(out, change)
    datakit.verify(out)
    with pytest.raises(datakit.DatakitError, match=r"d\.jsonl:\d+: differs"):
        datakit.verify(out, source=True)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([*TEXTS[:-1], TEXTS[-1] + "more"], r"d\.jsonl:12: differs"),
        ([*TEXTS, "new"], r"d\.jsonl:13: is in the sources, and neither"),
        (TEXTS[:-1], "from no document"),
    ],
)
def test_sources_that_differ_are_named(texts, message, made, tmp_path):
    with pytest.raises(datakit.DatakitError, match=message):
        datakit.verify(made, source=jsonl(tmp_path / "d.jsonl", texts))


def test_the_command_takes_sources_that_have_moved_and_fails_with_status_1(out, tmp_path):
    result = command("verify", out, "--source", jsonl(tmp_path / "d.jsonl", TEXTS))
    assert (result.returncode, "All 11 kept documents" in result.stdout) == (0, True)
    flip_a_bit(out / SHARD)
    result = command("verify", out)
    assert (result.returncode, SHARD in result.stderr, "Traceback" in result.stderr) == (1, True, False)


@pytest.mark.parametrize(
    "flags", [{}, {"repo_level": True, "format": "qwen"}, {"preset": "editor", "context": "related", "draws": 2}]
)
def test_many_tasks_find_what_one_does(tmp_path, monkeypatch, flags):
    monkeypatch.setattr("datakit.verifying.tasks._TASK_BYTES", 1)
    monkeypatch.setattr("datakit.sources.corpus._SMALLEST_TASK", 3000)
    files = {f"m{number}.py": small.CODE[200 * number :][:600] for number in range(30)}
    source = write_files(tmp_path / "repo", files)
    out = tmp_path / "out"
    manifest = datakit.infill(source, out=out, tokenizer=small.folder("gpt2"), filters="none", workers=1, **flags)
    before = snapshot(out)
    for workers in (1, 2):
        checked = datakit.verify(out, source=True, workers=workers, scratch=tmp_path / "scratch")
        assert checked["documents"] == manifest["counts"]["documents"]["kept"] == 30
    assert snapshot(out) == before and not list((tmp_path / "scratch").iterdir())

    (source / "m17.py").unlink()
    with pytest.raises(datakit.DatakitError, match=r"from no document|not in the sources"):
        datakit.verify(out, source=True, workers=1)


def test_only_the_first_problems_are_listed(tmp_path):
    data = jsonl(tmp_path / "d.jsonl", [f"text {number}" for number in range(50)])
    datakit.tokenize(data, out=tmp_path / "out", tokenizer=small.folder("gpt2"))
    jsonl(data, [f"other {number}" for number in range(50)])
    with pytest.raises(datakit.DatakitError, match=r"d\.jsonl:20: differs.*\nAnd 30 more"):
        datakit.verify(tmp_path / "out", source=True)


@pytest.fixture
def from_release_0_1(tmp_path, monkeypatch):
    """An output as that release made it: with credentials, an autosaved copy and a file that is now filtered out."""
    files = {
        "client.py": f'token = "{GITHUB_TOKEN}"\n',
        ".env": f"TOKEN={GITHUB_TOKEN}\n",
        ".ipynb_checkpoints/client-checkpoint.py": "x = 1\n",
        "node_modules/left/index.js": "export const two = 2\n",
    }
    source = write_files(tmp_path / "repo", files)
    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(Corpus, "__init__", functools.partialmethod(Corpus.__init__, as_in_0_1=True))
        datakit.infill(source, out=out, tokenizer=small.folder("gpt2"), filters="none", keep_secrets=True)

    def as_it_was_recorded(manifest):
        del manifest["settings"]["keep_secrets"]
        manifest["settings"]["filters"] = "code"

    edit_manifest(out, as_it_was_recorded)
    return out


def test_an_earlier_release_is_proved_with_the_documents_that_it_read(from_release_0_1):
    assert datakit.verify(from_release_0_1, source=True)["documents"] == 4
    packed = from_release_0_1.parent / "packed"
    datakit.pack(from_release_0_1, out=packed)
    assert datakit.verify(packed, source=True)["documents"] == 4


def test_a_difference_in_an_earlier_release_names_both_causes(from_release_0_1):
    (from_release_0_1.parent / "repo/.env").write_text("TOKEN=\n")
    with pytest.raises(datakit.DatakitError, match=r"\.env: differs.*Has it changed.*0\.1 read it differently"):
        datakit.verify(from_release_0_1, source=True)


def test_a_limit_is_applied_again(tmp_path):
    data = jsonl(tmp_path / "d.jsonl", [{"content": f"text {number}", "stars": number % 2} for number in range(50)])
    datakit.tokenize(data, out=tmp_path / "out", tokenizer=small.folder("gpt2"), limit=10, where="stars = 1")
    assert datakit.verify(tmp_path / "out", source=True)["documents"] == 5
