"""What the scan for credentials finds and what else it changes: `python -m benchmarks.credentials CORPUS.parquet`.

1. Recall. Credentials are made up at random and planted in small files, and a scanner scores if it flags the file
   (detect-secrets) or removes the whole value (datakit). detect-secrets runs with its default plugins and filters, and
   does not use the network. Do not adjust the rules to these files; the tests have their own.
2. False alarms. The corpus (columns `content` and `path`) and Python's library hold next to no real credential, so the
   files that change are counted. `--show` prints each changed line.
"""

import argparse
import base64
import random
import string
import sysconfig
import tempfile
import textwrap
import time
import uuid
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from detect_secrets import SecretsCollection
from detect_secrets.settings import default_settings

from datakit import documents, languages
from datakit.credentials import scrub

File = tuple[str, str]  # A path and a text.

COPIES = 10
PEER_STEP = 100
BATCH_FILES = 300

draw = random.Random(0)
ALNUM = string.ascii_letters + string.digits
HEX = "0123456789abcdef"
WORDS = ("amber", "falcon", "harbor", "meadow", "copper", "winter", "violet", "thunder")


def noise(length: int, alphabet: str = ALNUM) -> str:
    return "".join(draw.choices(alphabet, k=length))


def issued_token() -> str:
    return draw.choice(
        [
            "AKIA" + noise(16, string.ascii_uppercase + "234567"),
            "ghp_" + noise(36),
            "glpat-" + noise(20),
            f"xoxb-{noise(12, string.digits)}-{noise(13, string.digits)}-{noise(24)}",
            "sk_live_" + noise(24),
            "AIza" + noise(35, ALNUM + "-_"),
            "sk-ant-api03-" + noise(93, ALNUM + "-_") + "AA",
            "hf_" + noise(34, string.ascii_letters),
            f"SG.{noise(22)}.{noise(43)}",
            "npm_" + noise(36),
        ]
    )


def plain_key() -> str:
    encoded = base64.b64encode(draw.randbytes(32)).decode()
    return draw.choice([noise(32, HEX), noise(64, HEX), noise(24), noise(40), encoded, str(uuid.UUID(noise(32, HEX)))])


def password() -> str:
    word = draw.choice(WORDS)
    chosen = [f"{word.title()}{draw.randrange(1970, 2030)}!", f"{word}{draw.randrange(100)}", word + draw.choice(WORDS)]
    return draw.choice([*chosen, noise(10), noise(20), noise(14, ALNUM + "!*_-+=~^")])


def private_key() -> str:
    kind = draw.choice(["RSA ", "EC ", "OPENSSH ", ""])
    body = textwrap.wrap(base64.b64encode(draw.randbytes(400)).decode(), 64)
    return "\n".join([f"-----BEGIN {kind}PRIVATE" + " KEY-----", *body, f"-----END {kind}PRIVATE" + " KEY-----"])


# § stands for the credential, and ¶ for the credential with its line breaks escaped.
PLANTED: dict[str, tuple[Callable[[], str], list[File]]] = {
    "tokens with a known format": (
        issued_token,
        [
            ("bot.py", "client = Client('§')\n"),
            ("NOTES.md", "Use § until Friday.\n"),
            ("ci.yml", "steps:\n  - run: ./release §\n"),
            ("run.log", '{"level": "debug", "message": "sending\\n§\\n"}\n'),
        ],
    ),
    "keys known by their name": (
        plain_key,
        [
            ("weather.js", "export const OPENWEATHER_APPID_KEY = '§';\n"),
            ("Mailer.kt", 'private const val MAILJET_API_SECRET = "§"\n'),
            ("values.yaml", "datadog:\n  apiKey: §\n  site: eu\n"),
            ("settings.py", "SOCIAL_AUTH_GITHUB_SECRET = '§'\n"),
            ("appsettings.json", '{\n  "Jwt": {\n    "Key": "§",\n    "Issuer": "shop"\n  }\n}\n'),
            ("config.toml", '[search]\nadmin_api_key = "§"\n'),
            ("gradle.properties", "sonarToken=§\n"),
            ("fetch.sh", "wget --header='PRIVATE-TOKEN: §' $URL\n"),
            ("api.dart", "final response = await http.get(uri, headers: {'x-rapidapi-key': '§'});\n"),
            ("maps.html", '<script src="https://maps.test/js?appid=§"></script>\n'),
            ("Client.scala", 'val consumerSecret = "§"\n'),
            ("store.rb", "Store::Client.new(access_token: '§', retries: 3)\n"),
        ],
    ),
    "passwords in code": (
        password,
        [
            ("load.py", "engine = connect(host='db', user='etl', password='§', port=5439)\n"),
            ("Dao.java", 'private final String jdbcPassword = "§";\n'),
            ("mail.php", "$config['smtp_pass'] = '§';\n"),
            ("main.go", 'options := &redis.Options{Addr: "cache:6379", Password: "§"}\n'),
            ("pool.ts", 'const pool = new Pool({\n  user: "api",\n  password: "§",\n});\n'),
            ("Ftp.cs", 'request.Credentials = new NetworkCredential("upload", "§");\n'),
            ("sensor.ino", 'const char* wifiPassword = "§";\n'),
            ("wifi.ino", 'WiFi.begin("office", "§");\n'),
            ("report.r", 'con <- dbConnect(drv, user = "report", password = "§")\n'),
            ("sync.py", "ftp = FTP('files.test', 'sync', '§')\n"),
            ("dev.exs", 'config :shop, Shop.Repo,\n  username: "shop",\n  password: "§"\n'),
            ("init.sql", "GRANT ALL ON shop.* TO 'app'@'%' IDENTIFIED BY '§';\n"),
        ],
    ),
    "passwords in configuration": (
        password,
        [
            ("compose.yml", "services:\n  mq:\n    environment:\n      RABBITMQ_DEFAULT_PASS: §\n"),
            ("hosts.ini", "web1 ansible_user=deploy ansible_ssh_pass=§\n"),
            ("app.properties", "server.ssl.key-store-password=§\n"),
            ("context.xml", '<Resource name="jdbc/shop" username="shop" password="§" maxTotal="20"/>\n'),
            ("settings.xml", "<server>\n  <id>nexus</id>\n  <password>§</password>\n</server>\n"),
            ("main.tf", 'resource "db" "main" {\n  master_password = "§"\n}\n'),
            ("Dockerfile", "FROM mssql\nENV SA_PASSWORD=§\n"),
            ("backup.sh", "mysqldump --user=backup --password='§' shop > shop.sql\n"),
            ("grafana.ini", "[security]\nadmin_password = §\n"),
            ("sftp.json", '{\n  "host": "files.test",\n  "password": "§"\n}\n'),
            ("shop.service", '[Service]\nEnvironment="LDAP_BIND_PASSWORD=§"\n'),
            ("users.csv", "name,password\nann,§\n"),
        ],
    ),
    "passwords in URLs and connection strings": (
        password,
        [
            ("celery.py", "broker_url = 'amqps://worker:§@mq.test:5671/jobs'\n"),
            ("db.js", "mongoose.connect(`mongodb+srv://api:§@cluster.test/shop`);\n"),
            ("pip.conf", "[global]\nindex-url = https://ci:§@packages.test/simple\n"),
            ("web.config", '<add name="Shop" connectionString="Data Source=db;User ID=web;Password=§" />\n'),
            ("app.yml", "url: jdbc:postgresql://db/shop?user=app&password=§\n"),
        ],
    ),
    "private keys": (
        private_key,
        [
            ("signer.py", 'KEY = """§"""\n'),
            ("vars.json", '{"signing": "¶"}\n'),
            ("setup.sh", "cat > key <<END\n§\nEND\n"),
        ],
    ),
}


def scrubbed(files: list[File]) -> tuple[list[str], float]:
    """The texts, and the CPU seconds that the scan took."""
    rows = [{"path": path, "content": text, "language": languages.of_path(path)} for path, text in files]
    starts = range(0, len(rows), BATCH_FILES)
    batches = [pa.RecordBatch.from_pylist(rows[start : start + BATCH_FILES], documents.SCHEMA) for start in starts]
    start = time.process_time()
    batches = [scrub(batch) for batch in batches]
    seconds = time.process_time() - start
    return [text for batch in batches for text in batch["content"].to_pylist()], seconds


def flagged_by_peer(files: list[File]) -> list[bool]:
    flagged = []
    with tempfile.TemporaryDirectory() as folder, default_settings() as settings:
        settings.disable_filters("detect_secrets.filters.common.is_ignored_due_to_verification_policies")
        for path, text in files:
            file = Path(folder, Path(path).name)
            file.write_text(text)
            found = SecretsCollection()
            found.scan_file(str(file))
            flagged.append(bool(found))
    return flagged


def recall() -> None:
    print(f"{'planted':45} {'files':>6} {'datakit':>8} {'detect-secrets':>15}")
    total: Counter[str] = Counter()
    for name, (make, templates) in PLANTED.items():
        files = []
        values = []
        for path, template in templates * COPIES:
            values.append(make())
            files.append((path, template.replace("§", values[-1]).replace("¶", values[-1].replace("\n", "\\n"))))
        pairs = zip(values, scrubbed(files)[0], strict=True)
        ours = sum(not remains(value, text) for value, text in pairs)
        counts = Counter(files=len(files), ours=ours, peer=sum(flagged_by_peer(files)))
        print_recall(name, counts)
        total += counts
    print_recall("all", total)


def remains(value: str, text: str) -> bool:
    """Whether any 6 characters in a row of the value are left. A private key's first line is no secret."""
    secret = value.split("\n")[1] if "\n" in value else value
    return any(secret[start : start + 6] in text for start in range(len(secret) - 5))


def print_recall(name: str, counts: Counter[str]) -> None:
    files = counts["files"]
    print(f"{name:45} {files:6} {counts['ours'] / files:8.0%} {counts['peer'] / files:15.0%}")


def false_alarms(name: str, files: list[File], show: bool) -> None:
    texts, seconds = scrubbed(files)
    changed = [(path, old, new) for (path, old), new in zip(files, texts, strict=True) if old != new]
    print(f"{name}: datakit changes {len(changed)} of {len(files):,} files, at {megabytes(files) / seconds:,.0f} MB/s")
    sample = files[::PEER_STEP]
    start = time.process_time()
    flagged = sum(flagged_by_peer(sample))
    speed = megabytes(sample) / (time.process_time() - start)
    print(f"  detect-secrets flags {flagged} of {len(sample):,} (1 file in {PEER_STEP}), at {speed:.2f} MB/s")
    for path, old, new in changed if show else ():
        for line in sorted(set(old.splitlines()) - set(new.splitlines())):
            print(f"  {path}: {line.strip()[:100]!r}")


def megabytes(files: list[File]) -> float:
    return sum(len(text.encode()) for _, text in files) / 1e6


def python_library() -> list[File]:
    root = Path(sysconfig.get_path("stdlib"))
    files = [file for file in sorted(root.rglob("*.py")) if "site-packages" not in file.parts]
    return [(str(file.relative_to(root)), file.read_text(errors="replace")) for file in files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, metavar="CORPUS.parquet")
    parser.add_argument("--show", action="store_true")
    arguments = parser.parse_args()
    recall()
    table = pq.read_table(arguments.corpus, columns=["path", "content"])
    corpus = list(zip(table["path"].to_pylist(), table["content"].to_pylist(), strict=True))
    false_alarms(arguments.corpus.name, corpus, arguments.show)
    false_alarms("Python's library", python_library(), arguments.show)


if __name__ == "__main__":
    main()
