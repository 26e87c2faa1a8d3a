"""Every secret here is made of random characters at run time."""

import base64
import json
import random
import string
import textwrap

import pyarrow as pa
import pytest

import datakit
from datakit.credentials.redaction import redact, redact_values
from tests.cleaning.support import code, contents, dropped
from tests.outputs import jsonl


def noise(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


def marker(side, kind="RSA "):
    return f"{'-' * 5}{side} {kind}PRIVATE KEY{' BLOCK' * (kind == 'PGP ')}{'-' * 5}"


def key(kind="RSA ", size=610, headers=()):
    body = textwrap.wrap(base64.b64encode(random.Random(0).randbytes(size)).decode(), 64)
    return [marker("BEGIN", kind), *headers, *body, marker("END", kind)]


def redacted(text):
    column, counts = redact(pa.array(["before é", text, None, "after"], pa.large_string())[1:])
    assert column.to_pylist()[1:] == [None, "after"]
    assert not counts[1:].any()
    return column[0].as_py(), counts[0].tolist()


TOKENS = {
    "AKIA": noise(16, string.ascii_uppercase + "234567"),
    "ghp_": noise(36),
    "ghs_": noise(36),
    "github_pat_": f"{noise(22)}_{noise(59)}",
    "glpat-": noise(20),
    "xoxb-": f"{noise(12, string.digits)}-{noise(13, string.digits)}-{noise(24)}",
    "https://hooks.slack.com/services/": f"T{noise(8)}/B{noise(10)}/{noise(24)}",
    "AIza": noise(34) + "-",
    "GOCSPX-": noise(28),
    "sk_live_": noise(24),
    "sk-": noise(48),
    "sk-proj-": f"{noise(20)}_{noise(80)}",
    "sk-ant-": f"api03-{noise(95)}",
    "hf_": noise(34),
    "npm_": noise(36),
    "pypi-AgE": noise(150),
    "SG.": f"{noise(22)}.{noise(43)}",
    "dop_v1_": noise(64, "0123456789abcdef"),
    "shpat_": noise(32, "0123456789abcdef"),
    "glrt-": noise(20),
    "sq0atp-": noise(22),
    "dckr_pat_": noise(27),
    "hvs.": noise(95),
    "dapi": noise(32, "0123456789abcdef"),
    "eyJ": f"{noise(33)}.eyJ{noise(71)}.{noise(43)}",
}


@pytest.mark.parametrize("prefix", TOKENS)
def test_tokens(prefix):
    for template in ("{}", 'é = "{}";', "Bearer {}\n", r'"a\n{}"'):
        assert redacted(template.format(prefix + TOKENS[prefix])) == (template.format("<TOKEN>"), [0, 1, 0, 0])


@pytest.mark.parametrize("template", ["aws_secret_access_key = {}\n", '"SecretAccessKey": "{}",'])
def test_an_aws_secret_is_known_by_its_name(template):
    assert redacted(template.format(noise(38) + "/+")) == (template.format("<TOKEN>"), [0, 1, 0, 0])


def test_an_azure_key_is_known_by_its_name():
    template = "AccountName=shop;AccountKey={};EndpointSuffix=core.windows.net"
    assert redacted(template.format(noise(86) + "==")) == (template.format("<TOKEN>"), [0, 1, 0, 0])


@pytest.mark.parametrize(
    "template",
    [
        'URL = "postgres://app:{}@db:5432/shop"',
        "mongodb+srv://app:{}@cluster0.example.net/shop, then more",
        "redis://:{}@127.0.0.1",
        "git clone https://ann%40shop:{}@git.example.com/a.git",
        "jdbc:mysql://db/shop?user=app&password={}&ssl=true",
        "jdbc:sqlserver://db;user=app;Password={};",
        'sql.Open("mysql", "app:{}@tcp(db:3306)/shop")',
    ],
    ids=range(7),
)
def test_passwords_in_urls(template):
    for password in (noise(9), "p%40ss!w0rd", "p@ssw0rd", "a$b:c/d", "123456"):
        assert redacted(template.format(password)) == (template.format("<PASSWORD>"), [0, 0, 1, 0])


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (pa.string(), lambda text: text),
        (pa.dictionary(pa.int8(), pa.string()), lambda text: text),
        (pa.list_(pa.string()), lambda text: [None, text]),
        (pa.list_(pa.string(), 2), lambda text: [text, "x"]),
        (pa.large_list(pa.struct({"n": pa.int8(), "by": pa.string()})), lambda text: [None, {"n": 1, "by": text}]),
        (pa.map_(pa.string(), pa.string()), lambda text: [("a", None), ("by", text)]),
    ],
    ids=range(6),
)
def test_strings_at_any_depth_of_a_column(kind, shape):
    column = pa.array([shape("bo@example.com"), shape("x"), None, shape("ann@example.com")], kind)[1:]
    values, counts = redact_values(column)
    assert values.type == kind
    assert values.to_pylist() == [shape("x"), None, shape("<EMAIL>")]
    assert counts.sum(axis=1).tolist() == [0, 0, 1]


@pytest.mark.parametrize("glue", ["\n", "\r\n", r"\n", '\\n" +\n        "', "\n# ", " ", '");\nb.append("'])
@pytest.mark.parametrize(
    "lines",
    [key(), key("", 48), key("OPENSSH "), key("PGP ", headers=["Version: 2", ""]), key(headers=["Proc-Type: 4,ENC"])],
    ids=range(5),
)
def test_private_keys(glue, lines):
    template = 'a = "{0}"\nb = "{0}"\n'
    assert redacted(template.format(glue.join(lines))) == (template.format("<PRIVATE_KEY>"), [2, 0, 0, 0])


def test_a_key_without_its_end():
    assert redacted("\n".join(key(size=105)[:-1]) + "\nint x = 1;") == ("<PRIVATE_KEY>\nint x = 1;", [1, 0, 0, 0])
    assert redacted("\n".join(key()[:3]) + "\nint x = 1;") == ("<PRIVATE_KEY>\nint x = 1;", [1, 0, 0, 0])


@pytest.mark.parametrize(
    "address",
    ["ann@example.com", "a.b+c_d@mail.example.co.uk", "BO@EXAMPLE.ORG", "x@y.test", "li@163.com", "jo@shop.io"],
)
def test_addresses(address):
    for template in (
        "{}",
        "@author Ann <{}>",
        "mailto:{}?subject=a",
        "写信给{}。",
        r'"to:\n{}"',
        "Ask {}.",
        "Ann ({})",
        "1,Ann,{}",
        "ADMIN_EMAIL={}",
        "to = {}",
        "x = 1  # {}",
        "_a '{}'",
    ):
        assert redacted(template.format(address)) == (template.format("<EMAIL>"), [0, 0, 0, 1])


@pytest.mark.parametrize(
    "text",
    [
        "y = x@self.weight + q@k.T + a@b.to(device) + h@self.fc",
        "icon@2x.png lodash@4.17.21 actions/checkout@v4.1 this@Outer.id",
        "git@github.com:owner/name.git",
        'keys = x@layer.wk\ninstall("widget@1.0.0-beta.rc", "widget@2.1.0-rc.io", "logo@2x.ai")',
        "values = x@layer.ws\ngate = sigmoid(2 * h@cell.bi)\nreturn q@attention.to\nprint(a, b@model.id)",
        "ssh://deploy@build.example.com/srv http://localhost:8080/users/@me http://[::1]:80/@a http://host:80?a=@b",
        "redis://app:${PASSWORD}@db mysql://{user}:{password}@db ftp://%s:%s@%s amqp://a:$DB_PASSWORD@mq",
        "https://user:password@example.com https://a:<secret>@b.com https://a:****@b.com https://a:{{ .Secret }}@b.com",
        '"https://" + user + ":" + secret + "@" + host; a=1;password=form.value; "http://a/?password=" + secret',
        r'"\n@pytest.mark.io"' + "\n+@app.io\n",
        f"risk-{noise(40)} task_test_{noise(30)} hf_hub_download npm_config_registry ASIAN_LANGUAGE_CODES",
        f'pem.replace("{marker("BEGIN")}", "").replace("{marker("END")}", "")',
        f'START = "{marker("BEGIN")}";\nPKCS8EncodedKeySpec specification;\nSTOP = "{marker("END")}";',
        "\n".join(key()).replace("PRIVATE", "PUBLIC"),
    ],
    ids=range(14),
)
def test_code_that_only_looks_like_a_secret(text):
    assert redacted(text) == (text, [0, 0, 0, 0])


@pytest.mark.parametrize(
    "unit",
    [
        "a",
        "a@",
        "a.",
        "a@b.",
        "eyJ-",
        "sk-",
        "xoxb-1-",
        marker("BEGIN"),
        " ",
        "\\n",
        "://a:",
        "://a:b@",
        "&pwd=",
        "=a:b@tcp(",
        "x=a@b.io,",
    ],
)
@pytest.mark.timeout(60)
def test_long_repeats_do_not_stall_it(unit):
    start = f"ann@example.com ghp_{noise(36)} {marker('BEGIN')}("
    assert redacted(start + unit * (200_000 // len(unit)))[0].startswith("<EMAIL> <TOKEN> ")


def test_secrets_reach_no_file_and_those_of_kept_documents_are_counted(tmp_path):
    token, pem = "ghp_" + noise(36), "\n".join(key())
    texts = [
        f"# ann@example.com, bo@example.com\n{pem}\nt = '{token}'\n",
        f"# auto-generated with {token}\n",
        "# cy@example.com\n" + code(0),
        "# di@example.com\n" + code(0),
        code(1),
    ]
    source, out = jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out"
    counts = datakit.clean(source, redact=True, dedup="exact", out=out, workers=1)["counts"]
    assert contents(out) == ["# <EMAIL>, <EMAIL>\n<PRIVATE_KEY>\nt = '<TOKEN>'\n", "# <EMAIL>\n" + code(0), code(1)]
    assert (counts["redacted"], counts["documents"]["redacted"]) == ({"email": 3, "private_key": 1, "token": 1}, 2)
    listed = json.dumps(dropped(out))
    assert "with <TOKEN>" in listed
    assert token not in listed
    assert "@example" not in listed

    assert "redacted" not in datakit.clean(source, out=out, overwrite=True, workers=1)["counts"]
    assert contents(out)[0] == texts[0]
