"""C identifiers from a model's own names, which may be any text."""

import re
import unicodedata
from collections.abc import Iterable

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char16_t char32_t
char8_t class co_await co_return co_yield compl complex concept const const_cast consteval constexpr
constinit continue decltype default delete do double dynamic_cast else enum explicit export extern
false float for friend goto if imaginary inline int long mutable namespace new noexcept noreturn not
not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
restrict return short signed sizeof static static_assert static_cast struct switch template this
thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
volatile wchar_t while xor xor_eq assert errno i386 linux offsetof stderr stdin stdout unix
"""
_SYSTEM_HEADERS = """
alloca assert complex ctype endian errno features fenv float inttypes limits locale malloc math
memory sched setjmp signal stdarg stdbool stddef stdint stdio stdlib string strings threads time
unistd wchar
"""
RESERVED = frozenset(_KEYWORDS.split())


def identifier(text: str) -> str:
    """Letters, digits and single underscores, starting with a letter."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    word = re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_")
    return word if word[:1].isalpha() else f"x{word}"


def distinct(texts: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """An identifier for each text. They differ in more than case, since macros are upper-case."""
    used = {name.lower() for name in taken}
    names = []
    for text in texts:
        name = stem = identifier(text)
        number = 1
        while name.lower() in used:
            number += 1
            name = f"{stem}_{number}"
        used.add(name.lower())
        names.append(name)
    return names


def parameter_name(name: str) -> str:
    """A name that neither a keyword, a standard type nor a macro can take over."""
    could_be_macro = name.upper() == name
    return f"{name}_" if name in RESERVED or name.endswith("_t") or could_be_macro else name


def model_prefix(name: str) -> str:
    """The start of every public name, and the stem of the model's files."""
    prefix = identifier(name)
    clashes = prefix.lower() in {*_SYSTEM_HEADERS.split(), "all", "clean", "install", "test"}
    internal = re.fullmatch(r"[fmv]|rl|i32|i64|mask|attention|rushlight(_.*)?", prefix.lower())
    return f"{prefix}_model" if clashes or internal else prefix
