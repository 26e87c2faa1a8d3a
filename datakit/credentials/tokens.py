"""Access tokens that are known by their format, wherever they stand."""

from collections.abc import Iterator

from datakit.credentials.rules import TOKEN, Found, Rule, Syntax, regex

_ALNUM = "[A-Za-z0-9]"
_HEX = "[0-9a-fA-F]"
_BASE64 = "[A-Za-z0-9+/]"
_URL_SAFE = r"[\w-]"
_MASK = "xxxxxxxx"  # As manuals show a token.

# The issuer, the start of its tokens, which should be rare in honest code, and the rest.
FORMATS = (
    ("1Password", "A3-[A-Z0-9]{6}-", r"[A-Z0-9-]{11,12}(?:-[A-Z0-9]{5}){3}"),
    ("1Password", "ops_eyJ", _BASE64 + "{200,}=*"),
    ("Adobe", "p8e-", _URL_SAFE + "{32}"),
    ("age", "AGE-SECRET-KEY-1", "[A-Z0-9]{58}"),
    ("Alibaba Cloud", "LTAI", _ALNUM + "{12,20}"),
    ("Anthropic", "sk-ant-", _URL_SAFE + "{32,}"),
    ("Artifactory", "AKCp|cmVmd", _ALNUM + "{59,}"),
    ("Atlassian", "ATATT3|ATCTT3", r"[\w=-]{100,}"),
    ("Atlassian", "ATBB", _ALNUM + "{32}"),
    ("AWS", "(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{4}", "[A-Z0-9]{12}"),
    ("AWS Bedrock", "ABSK|bedrock-api-key-", _BASE64 + "{100,}=*"),
    ("Brevo", "xkeysib-|xsmtpsib-", _HEX + "{64}-" + _ALNUM + "{16}"),
    ("Buildkite", "bkua_", _HEX + "{40}"),
    ("CircleCI", "CCIPAT_", r"\w{60,}"),
    ("Clojars", "CLOJARS_", _HEX + "{60}"),
    ("Cloudflare", r"v1\.0-", _HEX + "{24}-" + _HEX + "{146}"),
    ("Databricks", "dapi", _HEX + r"{32}(?:-\d)?"),
    ("DigitalOcean", "do[opr]_v1_", _HEX + "{64}"),
    ("Discord", r"https://discord(?:app)?\.com/api/webhooks/", r"\d+/[\w-]{60,}"),
    ("Docker Hub", "dckr_[op]at_", _URL_SAFE + "{27,}"),
    ("Doppler", r"dp\.(?:pt|st|sa|ct)\.", r"(?:[\w-]+\.)?" + _ALNUM + "{40,}"),
    ("Duffel", "duffel_(?:test|live)_", r"[\w=-]{43}"),
    ("Dynatrace", r"dt0c01\.", _ALNUM + r"{24}\." + _ALNUM + "{64}"),
    ("EasyPost", "EZ[AT]K", _ALNUM + "{54}"),
    ("Facebook", "EAA[CM]", _ALNUM + "{100,}(?![+/=])"),
    ("Figma", "figd_", _URL_SAFE + "{40,}"),
    ("Flutterwave", "FLWSECK(?:_TEST)?-", _ALNUM + "{12,32}(?:-X)?"),
    ("Fly.io", "fo1_|fm1[ar]_|fm2_", r"[\w+/-]{43,}=*"),
    ("Frame.io", "fio-u-", r"[\w=-]{64}"),
    ("GitHub", "gh[pousr]_", _ALNUM + "{36,}"),
    ("GitHub", "github_pat_", r"\w{60,}"),
    ("GitLab", "gl(?:pat|dt|rt|ptt|cbt|ft|ffct|imt|agent|oas|soat)-|GR1348941", r"[\w-]{20,}(?:\.[0-9a-z.]{9,12})?"),
    ("Google", "AIza", _URL_SAFE + "{35,}"),
    ("Google", "GOCSPX-", _URL_SAFE + "{28,}"),
    ("Google", r"ya29\.|1//0", r"[\w.-]{50,}"),
    ("Grafana", "glc_|glsa_|eyJrIjoi", r"[\w+/]{32,}=*"),
    ("Groq", "gsk_", _ALNUM + "{48,}"),
    ("Heroku", "HRKU-", _URL_SAFE + "{36,}"),
    ("Hugging Face", "hf_|api_org_", _ALNUM + "{34,}"),
    ("Infracost", "ico-", _ALNUM + "{32}"),
    ("JSON Web Token", "eyJ", r"[\w-]{12,4096}+\.eyJ[\w-]{10,}+\.[\w-]{10,}"),
    ("LangSmith", "lsv2_(?:pt|sk)_", r"\w{40,}"),
    ("Linear", "lin_api_", _ALNUM + "{40}"),
    ("Mailgun", "key-[0-9a-f]{8}", "[0-9a-f]{24}"),
    ("Mapbox", r"sk\.eyJ", r"[\w-]{20,4096}+\.[\w-]{20,}"),
    ("Microsoft Teams", r"webhook\.office\.com/webhookb2/", r"[\w@/-]{100,}"),
    ("Netlify", "nfp_", _ALNUM + "{36}"),
    ("New Relic", "NR(?:AK|II|AA)-", _URL_SAFE + "{27,}"),
    ("Notion", "ntn_", _ALNUM + "{46}"),
    ("npm", "npm_", _ALNUM + "{36,}"),
    ("NVIDIA", "nvapi-", _URL_SAFE + "{60,}"),
    ("OpenAI, OpenRouter", "sk-(?:proj|svcacct|admin|or-v1)-", _URL_SAFE + "{32,}"),
    ("OpenAI, DeepSeek", "sk-[A-Za-z0-9]{12}", _ALNUM + "{20,}"),
    ("OpenShift", "sha256~", _URL_SAFE + "{43}"),
    ("Perplexity", "pplx-", _ALNUM + "{48}"),
    ("PlanetScale", "pscale_(?:tkn|oauth|pw)_", r"[\w=.-]{32,}"),
    ("Postman", "PMAK-", _HEX + "{24}-" + _HEX + "{34}"),
    ("Prefect", "pn[ub]_", _ALNUM + "{36}"),
    ("Pulumi", "pul-", _HEX + "{40}"),
    ("PyPI", "pypi-AgE", _URL_SAFE + "{50,}"),
    ("ReadMe", "rdme_", _ALNUM + "{70}"),
    ("Replicate", "r8_", _ALNUM + "{37}"),
    ("RubyGems", "rubygems_", _HEX + "{48}"),
    ("Scalingo", "tk-us-", _URL_SAFE + "{48}"),
    ("SendGrid", r"SG\.", r"[\w-]{22}\.[\w-]{43,}"),
    ("Sentry", "sntry[su]_", r"[\w+/=]{64,}"),
    ("Shippo", "shippo_(?:live|test)_", _HEX + "{40}"),
    ("Shopify", "shp(?:at|ca|pa|ss)_", _HEX + "{32}"),
    ("Slack", "xox[abeoprs]-|xapp-", r"\d+-[A-Za-z0-9-]{10,}"),
    ("Slack", r"https://hooks\.slack\.com/(?:services|workflows|triggers)/", r"T\w+/[\w/]{29,}"),
    ("SonarQube", "sq[apu]_", _HEX + "{40}"),
    ("Sourcegraph", "sgp_", r"\w{40,}"),
    ("Square", "sq0(?:atp|csp)-", _URL_SAFE + "{22,}"),
    ("Stripe", "[sr]k_(?:live|test|prod)_|whsec_", _ALNUM + "{20,}"),
    ("Supabase", "sbp_|sb_secret_", _URL_SAFE + "{31,}"),
    ("Tailscale", "tskey-", r"[a-z]+-\w+-\w{20,}"),
    ("Tavily", "tvly-", "(?:dev-|prod-)?" + _ALNUM + "{32,}"),
    ("Twilio", "SK[0-9a-f]{8}", "[0-9a-f]{24}"),
    ("Vault", r"hv[sbr]\.", _URL_SAFE + "{24,}"),
    ("xAI", "xai-", _ALNUM + "{80}"),
)
# Here the rare part is not at the start: the issuer, what comes before that part, the part, and the rest.
MARKED_FORMATS = (
    ("Microsoft Entra", r"[\w~.-]{3}\d", "Q~", r"[\w~.-]{31,34}"),
    ("Telegram", r"(?:bot)?\d{7,9}", r"\d:AA", _URL_SAFE + "{33}"),
    ("Terraform Cloud", _ALNUM + "{14}", r"\.atlasv1\.", r"[\w=-]{60,}"),
)


def _rule(before: str, rare_part: str, rest: str) -> Rule:
    pattern = rf"(?:(?<!{_ALNUM})|(?<=%[0-9A-F]{{2}})){before}(?:{rare_part}){rest}(?!{_ALNUM})"

    def find(text: str, syntax: Syntax) -> Iterator[Found]:
        return (Found(*match.span(), TOKEN) for match in regex(pattern).finditer(text) if _MASK not in match[0].lower())

    return Rule([rare_part.replace("/", r"\\*/")], find)  # JSON may escape the slashes of a URL.


RULES = (*(_rule("", start, rest) for _, start, rest in FORMATS), *(_rule(*row[1:]) for row in MARKED_FORMATS))
