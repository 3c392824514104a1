"""Keeping this machine's paths, which often name its user, out of what is sent to peers."""

import re

_FOLDERS = re.compile(
    r"""
    (?<![\w/.~<*)\]]) (?!(?<=:)//)              # Not within a word, a fraction, a closing tag or a URL,
    (?!/(?:ip4|ip6|dns[46]?|p2p|rollswarm)/)    # nor an address or a protocol id.
    (?:file://|~[\w.-]*|\.\.?)? /+
    (?:
        [^/\s'"`] [^/\n'"`:,;=]*                # A folder's name may have spaces inside it,
        (?<![\s(\[]) (?<!\s[~.]) (?<!\s\.\.)    # but does not end as the next path begins.
        /+
    )+
    """,
    re.VERBOSE,
)


def without_paths(text: str, known: str = "") -> str:
    """Shorten each path in a message to its last part, unless the reader has seen it in `known`."""
    return _FOLDERS.sub(lambda folders: folders[0] if folders[0] in known else "", text)
