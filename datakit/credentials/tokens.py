"""Access tokens, known by their formats. Adding one is adding a row."""

import re

from datakit.credentials.spans import Spans

# Each format's prefix and its rest. The prefixes alone say which documents to look into.
_TOKENS = (
    ("AKIA|ASIA|ABIA|ACCA", r"[A-Z0-9]{16}(?![A-Za-z0-9])"),  # AWS access key
    ("gh[pousr]_", r"[A-Za-z0-9]{36,}"),
    ("github_pat_", r"\w{60,}"),
    ("glpat-", r"[\w-]{20,}"),
    ("xox[abeoprs]-|xapp-", r"\d+-[A-Za-z0-9-]{10,}"),  # Slack
    (r"https://hooks\.slack\.com/services/", r"T\w+/B\w+/\w{20,}"),
    ("AIza", r"[\w-]{35,}"),  # Google
    ("GOCSPX-", r"[\w-]{28,}"),
    ("[sr]k_live_|[sr]k_test_", r"[A-Za-z0-9]{20,}"),  # Stripe
    ("sk-", r"(?:(?:proj|svcacct|admin|ant)-[\w-]{32,}|[A-Za-z0-9]{32,})"),  # OpenAI and Anthropic
    ("hf_", r"[A-Za-z0-9]{34,}"),
    ("npm_", r"[A-Za-z0-9]{36,}"),
    ("pypi-AgE", r"[\w-]{50,}"),
    (r"SG\.", r"[\w-]{22}\.[\w-]{43,}"),  # SendGrid
    ("dop_v1_", r"[0-9a-f]{64}"),  # DigitalOcean
    ("shp(?:at|ca|pa|ss)_", r"[0-9a-fA-F]{32}"),  # Shopify
    ("gl(?:dt|rt|ptt|cbt)-", r"[\w-]{20,}"),  # GitLab's deploy, runner, trigger and job tokens
    ("sq0(?:atp|csp)-", r"[\w-]{22,}"),  # Square
    ("dckr_pat_", r"[\w-]{27,}"),  # Docker Hub
    (r"hvs\.", r"[\w-]{90,}"),  # Vault
    ("dapi", r"[0-9a-f]{32}(?![A-Za-z0-9])"),  # Databricks
    ("eyJ", r"[\w-]{12,4096}+\.eyJ[\w-]{10,}+\.[\w-]{10,}"),  # JSON Web Token
)
# AWS secret keys and Azure storage keys have no prefix, and are known by the names that they are given.
_NAMES = "(?i:secret_?access_?key|aws_?secret_?key|account_?key)"
_NAMED = rf"{_NAMES}[\"'\s:=,>]{{1,12}}([A-Za-z0-9/+]{{40}}|[A-Za-z0-9/+]{{86}}==)(?![\w/+=])"
_FORMATS = "|".join(f"(?:{prefix}){rest}" for prefix, rest in _TOKENS)
_TOKEN = re.compile(rf"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))({_FORMATS})|{_NAMED}", re.ASCII)
_NAMED_TOKEN = re.compile(_NAMED, re.ASCII)

_PREFIXES = "|".join(prefix for prefix, _ in _TOKENS)
HINT = rf"(?:^|[^A-Za-z0-9]|\\[nrt])(?:{_PREFIXES})[\w/-]{{12}}|{_NAMES}"


def find(text: str) -> Spans:
    return (match.span(match.lastindex or 0) for match in _TOKEN.finditer(text))


def find_named(text: str) -> Spans:
    """Only the keys that are known by a name, which in JSON stands outside their string."""
    return (match.span(1) for match in _NAMED_TOKEN.finditer(text))
