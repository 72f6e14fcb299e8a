"""Text rules against C++ that clang accepts, but Metal does not or may not."""

import re

_SPACE = r"\b(?:device|constant|threadgroup|thread)\b"
_TYPE = r"(?:[\w:]+(?:<[^<>;()]*>)?)"
_STATEMENT_START = r"(?:^|(?<=[;{}(,]))\s*"

_BANNED = {
    "C-style pointer cast": rf"\(\s*(?:{_TYPE}\s+)*{_TYPE}\s*[*&]\s*\)\s*[\w(&*]",
    "const_cast": r"\bconst_cast\b",
    "lambda": r"(?:[=(,;{]|\breturn)\s*\[[^\[\]]*\]\s*[({]",
    "long long": r"\blong\s+long\b",
    "keyword that Metal lacks": r"\b(?:double|new|delete|throw|try|goto|virtual)\b",
    "reserved word as a name": r"\b(?!const\b|typename\b)\w+\s+(?:kernel|vertex|fragment|half)\s*[=;,)\[]",
}
# The formatting tells a declaration (T* x, T *x = ...) from a product (a * b).
_POINTER = re.compile(rf"{_STATEMENT_START}((?:{_TYPE}\s+)*{_TYPE})(?:[*&] +\w| +[*&]\w+\s*=)", re.M)
_POINTER_CAST = re.compile(r"_cast<([^()]*)[*&]\s*>\(")
_FUNCTION_NAME = re.compile(r"(\w+)\s*\(")


def violations(source):
    """The rules that `source` breaks, each with the text that breaks it."""
    found = [f"non-ASCII text: {text!a}" for text in re.findall(r"[^\x00-\x7f]+", source)]
    code = re.sub(r"//[^\n]*|/\*.*?\*/|^[ \t]*#[^\n]*", "", source, flags=re.S | re.M)
    for rule, pattern in _BANNED.items():
        found += [f"{rule}: {match[0].strip()}" for match in re.finditer(pattern, code)]
    for match in [*_POINTER.finditer(code), *_POINTER_CAST.finditer(code)]:
        if not re.search(rf"{_SPACE}|\b(?:auto|return)\b", match[1]):
            found.append(f"pointer or reference without an address space: {match[0].strip()}")

    calls = {}
    for head, body in _top_level(code):
        if _is_function(head, body):
            name = _FUNCTION_NAME.search(head)[1]
            calls[name] = set(re.findall(r"(?<![\w:.])(\w+)\s*(?:<[^;()]*>)?\(", body))
            if re.search(r"\bstatic\b", body):
                found.append(f"static local: in {name}")
            if "[[kernel]]" not in head and re.search(r"\bthreadgroup\b[^;*&()]*;", body):
                found.append(f"threadgroup memory declared in a helper: {name}")
        elif not re.match(r"(?:typedef|using|struct|enum|template|static_assert)\b|.*\bconstant\b|$", head):
            found.append(f"global without `constant`: {head}")
    return found + [f"recursion: {name}" for name in calls if name in _reachable(name, calls)]


def _top_level(code):
    """(what precedes the braces, what they hold) for each declaration outside all braces."""
    depth = start = opened = 0
    for match in re.finditer(r"[{};]", code):
        if match[0] == "{":
            opened = opened if depth else match.start()
            depth += 1
            continue
        depth -= match[0] == "}"
        if depth == 0:
            head_end = opened if match[0] == "}" else match.start()
            yield code[start:head_end].strip(), code[head_end : match.start()]
            start = match.end()


def _is_function(head, body):
    return bool(body) and head.endswith(")")


def _reachable(name, calls):
    reached, pending = set(), [name]
    while pending:
        callees = calls.get(pending.pop(), set()) - reached
        reached |= callees
        pending += callees
    return reached
