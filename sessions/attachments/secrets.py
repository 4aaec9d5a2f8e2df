"""Recognises credentials: by a file's name, in its text, and in an address."""

import re
from urllib.parse import unquote

_SECRET_NAME = re.compile(
    r"""\.env(?!\.(?:example|sample|template|dist)$)(?:[._-].*)? | \.envrc | \.dev\.vars
    | .*\.(?:env|pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|tfvars|tfstate(?:\.backup)?)
    | id_(?:rsa|dsa|ecdsa|ed25519)[^.]*
    | [._]netrc | \.(?:npmrc|pypirc|pgpass|htpasswd|git-credentials|my\.cnf|s3cfg|vault-token)
    | \.(?:ssh|aws|azure|gnupg|kube|docker|password-store) | \.\w+_history | kubeconfig
    | \.?(?:credentials|secrets?|client_secret.*|service[-_]account.*)\.(?:json|ya?ml|toml|txt|ini)
    | \.secrets? | credentials""",
    re.IGNORECASE | re.VERBOSE,
)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:\\[rn]|[\s\"'+,])+[\w+/:-]{7}"
    r"|PuTTY-User-Key-File-\d: \w"
)
# Each kind starts with a plain character, which lets the search skip quickly through other text.
_TOKEN = re.compile(
    r"""A[KS]IA[0-9A-Z]{16}\b                                                # AWS
    | AIza[\w-]{30,} | GOCSPX-[\w-]{24,} | ya29\.[\w-]{30,}                  # Google
    | gh[pousr]_[A-Za-z0-9]{30,} | github_pat_\w{60,}                        # GitHub
    | gl(?:pat|dt|rt|ptt)-[\w-]{20,}                                         # GitLab
    | hf_[A-Za-z0-9]{30,}                                                    # Hugging Face
    | sk-(?:proj|ant|or|svcacct|admin)-[\w-]{32,} | sk-[A-Za-z0-9]{32,}      # OpenAI and its like
    | gsk_[A-Za-z0-9]{40,} | xai-[A-Za-z0-9]{40,} | pplx-[A-Za-z0-9]{40,}    # Other model hosts
    | r8_[A-Za-z0-9]{35,} | nvapi-[\w-]{40,}
    | sk_live_\w{24,} | rk_live_\w{24,} | whsec_[A-Za-z0-9]{32,}             # Stripe
    | xox[abprs]-\d{9}[\w-]* | xapp-\d-[\w-]{30,}                            # Slack
    | hooks\.slack\.com/services/\w+/\w+/\w{20,} | discord\.com/api/webhooks/\d+/[\w-]{40,}
    | npm_[A-Za-z0-9]{36,} | pypi-AgE[\w-]{40,} | dckr_pat_[\w-]{24,}        # Registries
    | SG\.[\w-]{20,}\.[\w-]{40,} | do[opr]_v1_[0-9a-f]{64} | shp(?:at|ss)_[0-9a-f]{32}
    | hvs\.[\w-]{60,} | AGE-SECRET-KEY-1\w{50,} | AccountKey=[\w+/]{80,}
    | eyJ[\w-]{10,500}\.eyJ[\w-]{10,}\.[\w-]{20,}                            # A signed JSON token
    """,
    re.VERBOSE | re.ASCII,
)
# A token of no known kind gives itself away by what it is assigned to. This runs on lower case.
_ASSIGNED = re.compile(
    r"""(?:api[_-]?key|access[_-]?key|secret[_-]?key|secret|token|password|authorization)
    ["']?[ ]{0,20}[:=][ ]{0,20}["']?(?:bearer[ ]|basic[ ])?
    ([\w+/-]{24,500}+)={0,2}(?:["']|$)""",
    re.VERBOSE | re.ASCII | re.MULTILINE,
)
# Three groups of digits among letters: `k3x9ab7`, but not `sha256` or `base64`.
_RANDOM = re.compile(r"\d[a-z]+\d+[a-z]+\d")
_LOGIN = re.compile(r"://[^\s:/@\"'`]{0,200}:(?!\d+[?#])([^\s/@\"'`]{1,200})@([\w.$<{\[%-]+)")
_PLACEHOLDER = re.compile(
    r"x{6}|0{12}|example|your|placeholder|redacted|change[_-]?me|(?:[_-][a-z]{2,}){5}$",
    re.IGNORECASE,
)
# `${PASSWORD}`, `{password}`, `<password>`, `[password]`, `%s`, `%PASSWORD%`, `***` and `...`.
_VARIABLE = re.compile(r"\$\w+|.*[{<\[(].*[}>\])].*|%[sv]|%\w+%|[*.x…]+|[A-Z_]*PASS(?:WORD)?")
_SAMPLE_PASSWORD = re.compile(r"(?:my)?(?:pass(?:word|wd)?|pwd?|secret)")
_SAMPLE_HOST = re.compile(r"host(?:name)?|localhost|127\.0\.0\.1|example\.(?:com|org)|\W.*")

_ADDRESS = re.compile(r"(\w+://)(?:[^/?#]*@)?([^?#]*)(?:\?([^#]*))?")
# Any name may carry a token, so only parameters that are known to say which page it is are kept.
_PAGE_PARAMETER = re.compile(
    r"(?:q|query|search|title|page|p|v|id|lang|hl|tab|format|version)=(?!.*[\w-]{20})[^;=]*"
)
_PATH_PARAMETER = re.compile(r";\w+=[^/]*")


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.fullmatch(name) is not None


def holds_secret(text: str) -> bool:
    """Whether the text holds a private key, a token, or an address with a password."""
    return (
        _PRIVATE_KEY.search(text) is not None
        or any(map(_is_token, _TOKEN.finditer(text)))
        or any(_is_password(*login.groups()) for login in _LOGIN.finditer(text))
        or any(
            _RANDOM.search(value) and not _PLACEHOLDER.search(value)
            for value in _ASSIGNED.findall(text.lower())
        )
    )


def public_address(url: str) -> str:
    """The address without its login, its fragment, and anything else that could be a token."""
    if not (parts := _ADDRESS.match(url)):
        return url
    scheme, place, query = parts.groups("")
    kept = "&".join(filter(_PAGE_PARAMETER.fullmatch, query.split("&")))
    public = scheme + _PATH_PARAMETER.sub("", place) + (f"?{kept}" if kept else "")
    return _TOKEN.sub(lambda token: token[0][: token[0].rfind("/") + 1] + "…", public)


def without_echoes(page: str, url: str) -> str:
    """A page's text, without the tokens of its own address, which some pages repeat."""
    named = r"(?i)(?:token|key|secret|sig|signature|auth|password|sessionid)=([^&#;]{8,})"
    for value in re.findall(named, url):
        page = page.replace(value, "…").replace(unquote(value), "…")
    return page


def _is_token(found: re.Match[str]) -> bool:
    # In the middle of a word or of base64 data, a prefix is chance. `\n` in a string is no word.
    before = found.string[max(found.start() - 2, 0) : found.start()]
    is_within_word = before[-1:].isalnum() and before[-1].isascii() and before != "\\n"
    return not is_within_word and not _PLACEHOLDER.search(found[0])


def _is_password(password: str, host: str) -> bool:
    is_sample = _SAMPLE_PASSWORD.fullmatch(password) and _SAMPLE_HOST.fullmatch(host)
    return not (is_sample or _VARIABLE.fullmatch(password) or _PLACEHOLDER.search(password))
