"""Literal passwords and keys in code and configuration, and the honest code that looks like them."""

import ast
import configparser
import json
import random
import shlex
import sysconfig
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from datakit.credentials import scrub
from tests.credentials.support import batch_of, noise, scrubbed

PASSWORDS = [noise(18), noise(12), "Summer2024!", "hunter22", "Tr0ub4dor#3"]
KEYS = [noise(32), noise(40, "0123456789abcdef"), noise(20) + "+/" + noise(21) + "="]

# Each line has a file's name and its text, with § for the value.
WITH_PASSWORD = r"""
a.py        connect(user="shop", password="§")
a.py        DB_PASSWORD: str = '§'
a.py        self.passwd = b"§"
a.py        config["password"] = "§"
a.py        os.environ.get("DB_PASSWORD", "§")
a.py        os.getenv("DB_PASSWORD") or "§"
a.py        if password == "§":
a.py        password = SecretStr("§")
a.py        requests.get(url, auth=("ann", "§"))
a.py        server.login("ann@shop", "§")
a.py        dsn = "host=db user=shop password=§ sslmode=require"
a.py        # password: §
A.java      private static final String DB_PASS =⏎        "§";
A.java      source.setPassword("§");
A.java      properties.put("password", "§");
A.java      DriverManager.getConnection(url, "shop", "§");
A.java      if (password.equals("§")) {
A.cs        var text = "Server=db;User Id=sa;Password=§;Encrypt=true";
a.kt        val password: String = "§"
a.go        password := "§"
a.go        var dbPassword string = `§`
a.rs        const PASSWORD: &str = "§";
a.c         #define WIFI_PASSWORD "§"
a.c         const char password[] = "§";
a.js        const settings = { user: 'shop', pass: '§' };
a.js        const password = process.env.DB_PASSWORD || '§';
a.php       define('DB_PASSWORD', '§');
a.php       'password' => '§',
a.r         password <- "§"
a.gradle    storePassword "§"
a.sql       CREATE USER shop IDENTIFIED BY '§';
a.sql       ALTER ROLE shop WITH LOGIN PASSWORD '§';
a.tf        variable "db_password" {⏎  type    = string⏎  default = "§"⏎}
a.ps1       ConvertTo-SecureString "§" -AsPlainText -Force
a.json      {"user": "shop", "Password": "§"}
a.json      {"name": "DB_PASSWORD", "value": "§"}
a.toml      password = "§"
a.yaml      db:⏎  password: §⏎  port: 5432
a.yaml      environment:⏎  - MYSQL_ROOT_PASSWORD=§
a.yaml      - name: DB_PASSWORD⏎  value: §
a.yaml      password: >-⏎  §⏎user: shop
a.yaml      db: {user: shop, password: §}
a.ini       [db]⏎password = §
a.properties    spring.datasource.password=§
a.properties    spring.datasource.password=${DB_PASSWORD:§}
redis.conf  requirepass §
notes       machine db login shop password §
a.xml       <server><password>§</password></server>
a.xml       <add key="SmtpPassword" value="§"/>
a.xml       <user name="shop" password="§"/>
a.xml       <entry key="password">§</entry>
a.xml       <p><name>db.password</name>⏎<value>§</value></p>
a.sh        export PGPASSWORD=§
a.sh        DB_PASSWORD="${DB_PASSWORD:-§}"
a.sh        mysql -u root -p§ shop
a.sh        curl -s \⏎  -u ann:§ https://shop.test
a.sh        sshpass -p '§' ssh db
a.sh        docker login -u ann -p § registry
a.sh        migrate --password § --force
a.sh        migrate --password=§
Dockerfile  ENV DB_PASSWORD §
Dockerfile  RUN echo 'root:§' | chpasswd
Makefile    DB_PASSWORD ?= §
a.md        **Password:** `§`
a.md        My password is §.
a.py        PASSWORD = (⏎    "§"⏎)
a.py        password: str = Field(default="§")
A.cs        public string Password { get; set; } = "§";
a.cpp       std::string password{"§"};
a.xml       <property value="§" name="db.password"/>
a.xml       <property name="password"><value>§</value></property>
a.html      <pre>{&quot;password&quot;: &quot;§&quot;}</pre>
a.sh        sqlcmd -U sa -P §
slapd.conf  rootpw §
a.py        EMAIL_HOST_PASSWORD = "§"
a.py        PASSWORD_SMTP = f"§"
a.py        MySQLdb.connect("db", "root", "§", "shop")
a.py        User.objects.create_superuser("ann", "ann@shop", "§")
a.py        driver.find_element(By.ID, "password").send_keys("§")
a.py        connect("smtp://ann@shop.test:§@mail.test")
A.java      settings.put(Context.SECURITY_CREDENTIALS, "§");
A.java      keyStore.load(stream, "§".toCharArray());
a.js        new Sequelize('shop', 'root', '§', options);
a.go        Password: aws.String("§"),
a.rb        ENV.fetch("DB_PASSWORD") { "§" }
a.rs        env::var("DB_PASSWORD").unwrap_or("§".into())
a.c         mysql_real_connect(&db, "db", "root", "§", "shop", 0, NULL, 0);
a.sh        echo § | sudo -S ls
a.yaml      password: &shared §
a.yaml      args: ["--password", "§"]
a.json      {"adminPassword": {"value": "§"}}
a.sql       INSERT INTO users (name, password, since) VALUES ('ann', '§', NOW());
"""
WITH_KEY = r"""
a.py        API_KEY = "§"
a.py        SECRET_KEY = '§'
a.py        client = Client(token="§")
a.py        headers = {"X-Api-Key": "§"}
a.py        headers = {"Authorization": "Bearer §"}
a.py        get("https://shop.test/?access_token=§&page=2")
A.java      request.setHeader("X-Auth-Token", "§");
a.go        var signingKey = []byte("§")
a.ts        export const stripeKey: string = '§';
a.yaml      secret_key_base: §
a.yaml      kind: Secret⏎data:⏎  anything: §
a.ini       aws_secret_access_key = §
a.txt       AccountName=shop;AccountKey=§;EndpointSuffix=core.windows.net
a.xml       <string name="maps_api_key">§</string>
a.sh        curl -H "Authorization: token §" https://shop.test
.npmrc.example  //registry.shop.test/:_authToken=§
a.sh        deploy --token § --force
a.yaml      api_key:⏎  §⏎user: shop
a.js        jwt.sign({ id }, '§')
.env.example    SESSION_SECRET=§
a.tsx       <Map apiKey={"§"} />
a.json      {"api_keys": ["§"]}
a.js        createHmac('sha256', '§')
A.cs        new SymmetricSecurityKey(Encoding.UTF8.GetBytes("§"));
A.java      request.setHeader("Authorization", "Bearer " + "§");
"""
HONEST = r"""
a.py        password = os.environ["PASSWORD"]
a.py        connect(password=password1, token=args.token, secret=load_secret2())
a.py        PASSWORD = "password"; NEW_PASSWORD = "new_password2"; password = ""
a.py        password = f"{prefix}123456"; password = "%(password)s"; password = "<your password>"
a.py        token = "IDENTIFIER"; START_TOKEN = "<|im_start|>"; token_pattern = r"(?u)\b\w\w+\b"
a.py        key = "5d41402abc4b2a76b9719d911017c592"; cache_key = "Zk3Lq9XbT7mW2vRpYc8N"
a.py        password_hash = "5f4dcc3b5aa765d61d8327deb882cf99"; public_key = "Zk3Lq9XbT7mW2vRpYc8N"
a.py        password = "$2b$12$Zk3Lq9XbT7mW2vRpYc8NuO"
a.py        fields = ["username", "password", "address1"]
a.py        api_key = "YOUR_API_KEY"; api_key = "xxxxxxxxxxxxxxxx"; secret = "change-me-123"
a.py        password_error = "Wrong!"; password = "Enter your password"; first_pass = "forward"
a.py        def test_login():⏎    login(password="test123")
A.java      String url = "user="+user+"&password="+password+"&ssl=true";
A.java      String PASSWORD_KEY = "javax.security.auth.login.password"; this.password = passwd1;
A.java      String key = "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", secret = "PBKDF2WithHmacSHA256";
a.js        type = hidden ? "password" : "text123"; const { password: password2 } = form;
a.ts        interface User { password: string; token: Base64String; }
a.json      {"password": "Passwort", "confirmPassword": "Contraseña", "generate-password": "^1.7.0"}
a.yaml      password: ${{ secrets.PASSWORD }}⏎secret: shop-tls-2⏎api_key: !vault⏎db_password: *password1
a.yaml      password: "{{ vault_password }}"⏎password_file: /run/secrets/db⏎secret: /run/secrets/db1
a.sh        PASSWORD=$1; export DB_PASSWORD="$(cat secret1)"; mysql -u root -p"$PASSWORD"; PWD=/home/ann1
a.xml       <password>${env.PASSWORD}</password><input type="password" value=""/>
a.md        password: the one that you chose. The password is required. Bearer authentication is on.
a.sh        PASSWORD=$(openssl rand -hex 8); PASS=${1:?missing}; PASSWORD="$PART1$PART2"
a.php       ['password' => 'required|string|min:8', 'old_password' => 'input[name=pw]']
a.yaml      password: "%env(DB_PASSWORD)%"⏎db_password: ((db_password))⏎new_password: パスワード（8文字以上）
a.py        render_pass = "gbuffer0"; token = "0x6B175474E89094C44Da98b954EedeAC495271d0F"
a.md        Set it to sk-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx.
a.txt       How to reset a password⏎step-1⏎step-2
A.java      run("INSERT INTO users (name, password) VALUES ('"+name+"','"+password1+"')");
a.xml       <insert>INSERT INTO users (name, password) VALUES (@name1, @hash256)</insert>
            def f(password: SecretStr, token: Optional[str] = None): self.password = hash_password(password)
"""


def rows(table):
    pairs = [line.partition(" ")[::2] for line in table.strip("\n").split("\n")]
    return [(path or None, text.lstrip().replace("⏎", "\n")) for path, text in pairs]


def check(path, template, values, kind):
    for value in values:
        text, count = scrubbed(template.replace("§", value), path)
        assert (text.replace(f"REDACTED_{kind}", "§").replace(f"<{kind}>", "§"), count) == (template, 1), value


@pytest.mark.parametrize(("path", "template"), rows(WITH_PASSWORD))
def test_passwords(path, template):
    check(path, template, PASSWORDS, "PASSWORD")
    check(path, f"é\n{template}\n".replace("\n", "\r\n"), PASSWORDS[::2], "PASSWORD")


@pytest.mark.parametrize(("path", "template"), rows(WITH_KEY))
def test_keys(path, template):
    check(path, template, KEYS, "TOKEN")
    check(path, f"é\n{template}\n".replace("\n", "\r\n"), KEYS[:1], "TOKEN")


@pytest.mark.parametrize(("path", "text"), rows(HONEST))
def test_honest_code_stays(path, text):
    assert scrubbed(text, path) == (text, 0)


@pytest.mark.parametrize("value", ["sunshine", "correct horse battery staple", "123456789", "pä55wört!"])
def test_a_password_need_not_look_random(value):
    check("a.py", 'password = "§"', [value], "PASSWORD")


@pytest.mark.parametrize(
    ("path", "header", "row"),
    [
        ("users.csv", "id,password,name\r\n", "17,§,Ann-1\r\n"),
        ("users.csv", '"name";"Password"\n', '"Ann; Lee";"§"\n'),
        ("README.md", "# Logins\n\n| user | password |\n|---|---|\n", "| ann1 | `§` |\n"),
    ],
)
def test_a_column_of_passwords(path, header, row):
    text = header + "".join(row.replace("§", password) for password in PASSWORDS)
    assert scrubbed(text, path) == (header + row.replace("§", "<PASSWORD>") * len(PASSWORDS), len(PASSWORDS))


def test_the_words_of_a_wallet():
    check("a.js", 'const mnemonic = "§";', [" ".join(["cactus", "eagle", "harbor", "napkin"] * 3)], "PASSWORD")


def test_a_setting_on_its_own_line_may_hold_any_symbol():
    check("a.properties", "db.password=§\ndb.user=shop", ["k9;X&q<2,zR>7)w]"], "PASSWORD")


def test_a_setting_inside_a_string_of_several_lines():
    check("a.py", 'text = """\nDB_PASSWORD=§\n"""', [noise(18)], "PASSWORD")


def test_a_strong_password_in_a_test_may_be_real():
    check("a.py", 'def test_login():\n    login(password="§")', [noise(12), "Summer2024!"], "PASSWORD")


@pytest.mark.parametrize(("path", "template"), rows(WITH_PASSWORD))
def test_text_inside_json_is_read_as_text(path, template):
    text = template.replace("§", noise(18))
    for depth in (1, 2):
        text = json.dumps({"text": f"first\n{text}\nlast", "next": "it's"})
        result = scrubbed(text)[0]
        for _ in range(depth):
            result = json.loads(result)["text"].removeprefix("first\n").removesuffix("\nlast")
        assert result.replace("REDACTED_PASSWORD", "§").replace("<PASSWORD>", "§") == template


def test_the_result_is_well_formed():
    def result(path, template):
        return scrubbed(template.replace("§", noise(16)), path)[0]

    assert ast.literal_eval(result("a.py", r'{"password": "a\"§\\"}')) == {"password": "<PASSWORD>"}
    assert yaml.safe_load(result("a.yaml", "password: §  # ours")) == {"password": "<PASSWORD>"}
    assert tomllib.loads(result("a.toml", "password = '''§'''")) == {"password": "<PASSWORD>"}
    root = ElementTree.fromstring(result("web.config", '<a password="§"><password>§</password></a>'))
    assert root.get("password") == root[0].text == "REDACTED_PASSWORD"
    words = shlex.shlex(result("a.sh", "PASSWORD=§ run --password '§'"), posix=True, punctuation_chars=True)
    assert list(words) == ["PASSWORD=REDACTED_PASSWORD", "run", "--password", "<PASSWORD>"]
    settings = configparser.ConfigParser()
    settings.read_string(result("a.ini", "[db]\r\npassword = §\r\nuser = shop\r\n"))
    assert dict(settings["db"]) == {"password": "<PASSWORD>", "user": "shop"}


def test_any_mix_of_syntaxes_is_scrubbed_once_and_stays_json():
    draw = random.Random(0)
    lines = [text.replace("§", draw.choice(PASSWORDS + KEYS)) for _, text in rows(WITH_PASSWORD) + rows(WITH_KEY)]
    for _ in range(300):
        pieces = [line[draw.randrange(4) : len(line) - draw.randrange(3)] for line in draw.choices(lines, k=3)]
        scrubbed(draw.choice(["\n", " ", "é\r\n"]).join(pieces), draw.choice([None, "a.py", "a.sh", "a.xml"]))
        assert len(json.loads(scrubbed(json.dumps(pieces))[0])) == 3


@pytest.mark.parametrize("path", ["a.py", None])
def test_at_most_one_file_in_a_thousand_changes_in_pythons_library(path):
    files = [file for file in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-packages" not in file.parts]
    batch = scrub(batch_of([file.read_text(errors="replace") for file in files], path))
    changed = [file.name for file, count in zip(files, batch["credentials"].to_pylist(), strict=True) if count]
    assert len(files) > 500
    assert len(changed) <= max(len(files) // 1000, 1), changed
