"""Where a CI job can get the stepcheck that is running now."""

import json
import re
from importlib.metadata import distributions
from urllib.parse import quote, urlsplit, urlunsplit

_PLAIN = "/:@%+~[]"
"""Whatever else is in a URL is escaped, so that it means nothing to YAML or to a workflow."""


def installed_source() -> str | None:
    records = (each.read_text("direct_url.json") for each in distributions(name="stepcheck"))
    return source_of(next(records, None) or "{}")


def source_of(direct_url: str) -> str | None:
    """A requirement for the very commit, without credentials, if it came from a remote one."""
    record = json.loads(direct_url)
    url, origin = urlsplit(record.get("url", "")), record.get("vcs_info")
    if not origin or url.scheme == "file" or not url.hostname:
        return None
    scheme, host = url.scheme, url.netloc.rpartition("@")[2]
    if scheme == "ssh":  # A runner has no key. Hosts serve the same path over HTTPS.
        scheme, host = "https", re.sub(r":\d*$", "", host)
    address = urlunsplit((scheme, host, url.path, "", ""))
    source = quote(f"{origin['vcs']}+{address}@{origin['commit_id']}", _PLAIN)
    folder = record.get("subdirectory")
    return f"{source}#subdirectory={quote(folder)}" if folder else source
