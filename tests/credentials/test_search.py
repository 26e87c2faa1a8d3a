"""Tokens, URLs, private keys and e-mail addresses. Every secret here is made of random characters at run time."""

import base64
import json
import string
import urllib.parse

import pytest

from datakit.credentials.scrubbing import redact_emails
from tests.credentials.support import batch_of, key, marker, noise, scrubbed


def redacted(text):
    text, count = scrubbed(text)
    batch, emails = redact_emails(batch_of([text]))
    return batch["content"][0].as_py(), count + emails[0]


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
    "gsk_": noise(52),
    "SK": noise(32, "0123456789abcdef"),
    "AGE-SECRET-KEY-1": noise(58, string.ascii_uppercase),
    "https://discord.com/api/webhooks/": f"{noise(18, string.digits)}/{noise(68)}",
    noise(9, string.digits) + ":AA": noise(33),
    "abc8Q~": noise(34),
    "eyJ": f"{noise(33)}.eyJ{noise(71)}.{noise(43)}",
}


@pytest.mark.parametrize("prefix", TOKENS)
def test_tokens(prefix):
    for template in ("{}", 'é = "{}";', "Bearer {}\n", r'"a\n{}"'):
        assert redacted(template.format(prefix + TOKENS[prefix])) == (template.format("<TOKEN>"), 1)


@pytest.mark.parametrize("template", ["aws_secret_access_key = {}\n", '"SecretAccessKey": "{}",'])
def test_an_aws_secret_is_known_by_its_name(template):
    assert redacted(template.format(noise(38) + "/+")) == (template.format("<TOKEN>"), 1)


def test_an_azure_key_is_known_by_its_name():
    template = "AccountName=shop;AccountKey={};EndpointSuffix=core.windows.net"
    assert redacted(template.format(noise(86) + "==")) == (template.format("<TOKEN>"), 1)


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
        assert redacted(template.format(password)) == (template.format("<PASSWORD>"), 1)


@pytest.mark.parametrize(
    "template",
    [r'{{"dsn": "mysql:\/\/shop:{}@db:3306\/orders"}}', "url=jdbc:oracle:thin:shop/{}@db:1521/orders"],
)
def test_passwords_in_other_urls(template):
    assert redacted(template.format(noise(8))) == (template.format("<PASSWORD>"), 1)


def test_tokens_by_their_place():
    basic = base64.b64encode(f"ann:{noise(9)}".encode()).decode()
    for template, token in [
        ("Authorization: Basic {}", basic),
        ("https://{}@git.shop.test/a.git", noise(40)),
        ("https://shop.blob.test/a?sv=2024&sig={}&sp=r", noise(43) + "%3D"),
    ]:
        assert redacted(template.format(token)) == (template.format("<TOKEN>"), 1)


def test_private_keys_in_other_encodings():
    pem = "\n".join(key())
    bare = "MIIEvQIBADANBgkqhkiG9w0" + "BAQEFAASC" + "\n".join(key()[1:-1])
    for encoded in (
        urllib.parse.quote(pem),
        urllib.parse.quote_plus(pem),
        pem.replace("\n", "&#10;"),
        pem.replace("\n", "<br>"),
        pem.replace("\n", r"\\n").replace("/", r"\/").replace("+", r"\u002B"),
        base64.b64encode(pem.encode()).decode(),
        bare,
    ):
        assert redacted(f'a = "{encoded}"') == ('a = "<PRIVATE_KEY>"', 1)
    web_key = {"kty": "EC", "x": noise(44), "d": noise(43)}
    assert json.loads(redacted(json.dumps(web_key))[0]) == web_key | {"d": "<PRIVATE_KEY>"}


@pytest.mark.parametrize("glue", ["\n", "\r\n", r"\n", '\\n" +\n        "', "\n# ", " ", '");\nb.append("'])
@pytest.mark.parametrize(
    "lines",
    [key(), key("", 48), key("OPENSSH "), key("PGP ", headers=["Version: 2", ""]), key(headers=["Proc-Type: 4,ENC"])],
    ids=range(5),
)
def test_private_keys(glue, lines):
    template = 'a = "{0}"\nb = "{0}"\n'
    assert redacted(template.format(glue.join(lines))) == (template.format("<PRIVATE_KEY>"), 2)


def test_a_key_without_its_end():
    assert redacted("".join(f'echo "{line}" >> key\n' for line in key()[:4])) == ('echo "<PRIVATE_KEY>" >> key\n', 1)
    assert redacted("\n".join(key(size=105)[:-1]) + "\nint x = 1;") == ("<PRIVATE_KEY>\nint x = 1;", 1)
    assert redacted("\n".join(key()[:3]) + "\nint x = 1;") == ("<PRIVATE_KEY>\nint x = 1;", 1)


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
        assert redacted(template.format(address)) == (template.format("<EMAIL>"), 1)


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
    assert redacted(text) == (text, 0)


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
        "password=",
        'password="',
        "key",
        "token: a1b\n",
        "password = \\",
        "curl -u a:",
        "mysql -p",
        'login("',
        "kind: Secret\n",
        "IBAAKC",
        "(password) values ('",
        "| password |\n|-|\n",
        "://a@",
    ],
)
@pytest.mark.timeout(60)
def test_long_repeats_do_not_stall_it(unit):
    start = f"ann@example.com ghp_{noise(36)} {marker('BEGIN')}("
    assert redacted(start + unit * (100_000 // len(unit)))[0].startswith("<EMAIL> <TOKEN> ")
