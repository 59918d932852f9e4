"""Removes credentials from text that leaves the library: errors, notes, logs and the record.

Credentials are the user information and the query string of a URL. `pathlib` turns `https://` into
`https:/`, so that spelling counts as a URL too.
"""

import re

_SCHEME_END = r"(?:(?<=\w\w)://|(?<=http):/(?!/)|(?<=https):/(?!/))"
# What follows a colon that starts no password: a port, a space, or the next URL of an fsspec chain.
_NO_PASSWORD = r"\d*(?:[/?]|$)|\d+\W*\s|\s|:\w+://"
# The second alternative is a password with an unquoted /, ? or space. In hf://, @ introduces a revision.
_USER_INFO = re.compile(
    rf"(?<!\bhf)({_SCHEME_END})(?:[^\s/?]*@|[^\s/?:\[@]*:(?!{_NO_PASSWORD})[^@\n]*@(?:[^\s/?]*@)?)",
    re.IGNORECASE,
)
_URL_START = re.compile(_SCHEME_END, re.IGNORECASE)
# In text, a path may contain spaces if the query has a parameter, and so may the query between parameters.
_QUERY = re.compile(
    rf"({_SCHEME_END}(?:[^\s?]*|[^\n?]{{0,2048}}(?=\?\S*=)))(\?\S+(?: \S*[=&]\S*)*)", re.IGNORECASE
)
_CLOSING_PUNCTUATION = "'\"`)]}>.,:;"


def redact_url(path: str) -> str:
    """Return `path` without credentials, wherever in it the URL starts. Any other path is unchanged."""
    if ":/" not in path or not _URL_START.search(path):
        return path
    return _USER_INFO.sub(r"\1", path).partition("?")[0]


def redact_text(text: str) -> str:
    """Return `text` with every URL in it redacted."""
    return _QUERY.sub(_remove_query, _USER_INFO.sub(r"\1", text)) if ":/" in text else text


def _remove_query(match: re.Match[str]) -> str:
    url, query = match.groups()
    return url + query[len(query.rstrip(_CLOSING_PUNCTUATION)) :]
