"""Files, chats, other columns, and the commands from end to end."""

import json

import pyarrow as pa
import pytest

import datakit
from datakit import documents
from datakit.credentials import scrub
from tests import tokenizers as small
from tests.cleaning.support import code, contents, dropped, kept
from tests.credentials.support import batch_of, key, noise
from tests.outputs import examples, jsonl

TOKEN = "ghp_" + noise(36)
PEM = "\n".join(key()) + "\n"


def outcome(path, text):
    return scrub(batch_of([text], path)).to_pylist()[0]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        *((path, "A=b\n") for path in (".env", "api/.env.production", "docker/prod.env", "vendor\\.ENV", ".envrc")),
        *((path, "a:b\n") for path in ("home/.aws/credentials", ".pgpass", ".netrc", "id_ed25519", "a.tfstate")),
        *((path, noise(24) + "\n") for path in ("api_key.txt", "secrets/db_password", "production.key", "token")),
        ("ann_accessKeys.csv", f"\ufeffAccess key ID,Secret access key\r\n{noise(20)},{noise(40)}\r\n"),
        ("deploy", "\ufeff" + PEM),
        ("tls/server.pem", "subject=shop\n" + PEM),
        ("shop-4711.json", json.dumps({"type": "service_account", "private_key": PEM}, indent=2)),
        ("config/secrets.yml", f"db:\n  password: {noise(12)}\n"),
        (".npmrc", f"//registry.shop.test/:_authToken={noise(30)}\n"),
    ],
    ids=lambda value: value[:20],
)
def test_files_that_exist_to_hold_credentials_are_dropped_unquoted(path, text):
    row = outcome(path, text)
    assert (row["reason"], row["content"], row["credentials"]) == ("credentials", "", 0)
    assert "--keep-secrets" in row["detail"]


@pytest.mark.parametrize(
    "path",
    [".env.example", ".env.local.sample", "example.env", "src/.env.js", "env.py", ".npmrc", "id_rsa.pub", "ca.pem"],
)
def test_templates_and_settings_stay(path):
    row = outcome(path, "PASSWORD=\nPORT=80\n")
    assert (row["reason"], row["content"]) == (None, "PASSWORD=\nPORT=80\n")


@pytest.mark.parametrize(("path", "text"), [("api_key.txt", "YOUR_KEY_HERE"), ("commit.txt", noise(24))])
def test_a_file_of_one_word_needs_both_the_name_and_the_look_of_a_secret(path, text):
    assert outcome(path, text)["content"] == text


def test_a_detail_says_where_the_credential_is():
    detail = outcome("secrets.toml", f'user = "shop"\npassword = "{noise(12)}"\n')["detail"]
    assert detail.startswith("Holds 1 credential, starting with a password in line 2.")


def test_chats_stay_json_and_lose_credentials_in_every_part():
    def chat(token, password, pem):
        call = {"type": "function", "function": {"name": "login", "arguments": {"db": {"password": password}}}}
        messages = [
            {"role": "user", "content": f'Why does\npassword = "{password}"\nfail? é\n{pem}'},
            {"role": "assistant", "content": "", "reasoning_content": f"Use\t{token}", "tool_calls": [call]},
            {"role": "tool", "content": json.dumps({"config": f"user: shop\npassword: {password}\n"})},
        ]
        return json.dumps({"messages": messages}, ensure_ascii=False)

    batch = scrub(batch_of([chat(TOKEN, "Summer2024!", PEM), ""]), are_chats=True)
    assert batch["content"].to_pylist() == [chat("<TOKEN>", "<PASSWORD>", "<PRIVATE_KEY>\n"), ""]
    assert batch["credentials"].to_pylist() == [5, 0]


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (pa.string(), lambda text: text),
        (pa.string_view(), lambda text: text),
        (pa.binary(), str.encode),
        (pa.json_(), lambda text: json.dumps([text])),
        (pa.dictionary(pa.int8(), pa.string()), lambda text: text),
        (pa.list_(pa.string()), lambda text: [None, text]),
        (pa.list_(pa.string(), 2), lambda text: [text, "x"]),
        (pa.large_list(pa.struct({"n": pa.int8(), "by": pa.string()})), lambda text: [None, {"n": 1, "by": text}]),
        (pa.map_(pa.string(), pa.string()), lambda text: [("a", None), ("by", text)]),
        (pa.map_(pa.string(), pa.list_(pa.string())), lambda text: [("by", [text])]),
    ],
    ids=range(10),
)
def test_strings_at_any_depth_of_a_column(kind, shape):
    column = pa.array([shape(TOKEN), shape("x"), None, shape(TOKEN)], kind)[1:]
    batch = scrub(batch_of(["a", "b", "c"], notes=column))
    assert batch["notes"].type == kind
    assert batch["notes"].to_pylist() == [shape("x"), None, shape("<TOKEN>")]
    assert batch["credentials"].to_pylist() == [0, 0, 1]


def test_a_columns_name_can_make_its_values_secret():
    value = noise(24)
    columns = {
        "api_key": pa.array([value]),
        "id": pa.array([value]),
        "login": pa.array([{"password": value}]),
        "env": pa.array([[("DB_PASSWORD", value)]], pa.map_(pa.string(), pa.string())),
        "field": pa.array([{"name": "password", "value": value}]),
        "image": pa.array([b"\xff" + TOKEN.encode()]),
    }
    row = scrub(batch_of(["a"], **columns)).to_pylist()[0]
    expected = ["<TOKEN>", value, {"password": "<PASSWORD>"}, [("DB_PASSWORD", "<PASSWORD>")]]
    expected += [{"name": "password", "value": "<PASSWORD>"}, b"\xff" + TOKEN.encode()]
    assert [row[name] for name in columns] == expected


def test_a_tools_default_is_named_by_its_parameter():
    def chat(password):
        return json.dumps({"tools": [{"password": {"type": "string", "default": password}}]})

    assert scrub(batch_of([chat(noise(12))]), are_chats=True)["content"].to_pylist() == [chat("<PASSWORD>")]


def test_a_detail_and_a_repositorys_url_are_scrubbed():
    row = {"content": "a", "detail": f"Line 1: {TOKEN}", "repository": f"https://ann:{noise(9)}@git.test/shop"}
    [row] = scrub(pa.RecordBatch.from_pylist([row], documents.SCHEMA)).to_pylist()
    assert (row["detail"], row["repository"]) == ("Line 1: <TOKEN>", "https://ann:<PASSWORD>@git.test/shop")


def test_an_output_has_no_credential_unless_it_is_told_to(tmp_path):
    files = {".env": f"A={noise(16)}\n", "a.py": f"t = '{TOKEN}'\n", "b.py": f"# auto-generated with {TOKEN}\n"}
    (tmp_path / "shop").mkdir()
    for name, text in files.items():
        (tmp_path / "shop" / name).write_text(text)
    options = {"tokenizer": small.folder("gpt2"), "workers": 1, "rate": 0}
    counts = datakit.infill(tmp_path / "shop", out=tmp_path / "safe", **options)["counts"]
    assert counts["credentials"] == {"replaced": 2, "documents": 2}
    assert counts["documents"]["dropped"] == {"credentials": 1, "generated": 1}
    assert dropped(tmp_path / "safe")["b.py"]["detail"] == "Line 1 says: # auto-generated with <TOKEN>"
    assert noise(16) not in json.dumps(dropped(tmp_path / "safe"))
    assert [example["source"] for example in examples(tmp_path / "safe")] == ["a.py"]
    assert datakit.verify(tmp_path / "safe", source=tmp_path / "shop", workers=1)

    datakit.clean(tmp_path / "shop", out=tmp_path / "all", keep_secrets=True, filters="none", workers=1)
    assert contents(tmp_path / "all") == list(files.values())


def test_redact_adds_addresses_and_counts_those_of_kept_documents(tmp_path):
    texts = [
        f"# ann@example.com, bo@example.com\nt = '{TOKEN}'\n",
        "# auto-generated by ed@example.com\n",
        "# cy@example.com\n" + code(0),
        "# di@example.com\n" + code(0),
    ]
    source = jsonl(tmp_path / "a.jsonl", [{"content": text, "by": "fa@example.com"} for text in texts])
    out = tmp_path / "out"
    counts = datakit.clean(source, redact=True, dedup="exact", out=out, workers=1)["counts"]
    assert contents(out) == ["# <EMAIL>, <EMAIL>\nt = '<TOKEN>'\n", "# <EMAIL>\n" + code(0)]
    assert (counts["redacted"], counts["documents"]["redacted"]) == ({"email": 5}, 2)
    assert "@example" not in json.dumps([dropped(out), kept(out)])

    assert "redacted" not in datakit.clean(source, out=out, overwrite=True, workers=1)["counts"]
    assert contents(out)[0] == texts[0].replace(TOKEN, "<TOKEN>")


def test_a_benchmarks_string_is_found_although_its_password_is_replaced(tmp_path):
    solution = f'def login(client):\n    return client.connect(password="{noise(12)}")\n'
    benchmark = jsonl(tmp_path / "tasks.jsonl", [{"solution": solution}])
    source = jsonl(tmp_path / "a.jsonl", [code(0) + solution, code(1)])
    datakit.clean(source, decontaminate=benchmark, out=tmp_path / "out", workers=1)
    assert contents(tmp_path / "out") == [code(1)]
