"""C identifiers from a model's own names, which may be any text."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from rushlight.targets import INTRINSICS_HEADERS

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
_MACROS = """
L_ctermid L_tmpnam P_tmpdir cdecl d_fileno far h_addr h_errno hyper interface math_errhandling
near pascal s6_addr sa_handler sa_sigaction sched_priority si_addr si_band si_fd si_int si_pid
si_ptr si_status si_uid si_value small st_atime st_ctime st_mtime typeof_unqual
"""
"""The macros of C libraries that are not all upper-case."""
_SYSTEM_HEADERS = """
aio aliases alloca ar argp argz assert byteswap complex conio corecrt cpio cpuid crtdefs ctype
direct dirent dlfcn elf endian envz err errno error execinfo fastmath fcntl features fenv float
fmtmsg fnmatch fts ftw getopt glob grp iconv ieee754 ieeefp ifaddrs inttypes io iso646 langinfo
libgen libintl limits link locale malloc math memory mm3dnow mm_malloc mntent monetary mqueue ndbm
netdb newlib nl_types obstack paths picolibc poll printf process pthread pty pwd reent regex resolv
sal sched search semaphore setjmp shadow signal spawn stdalign stdarg stdatomic stdbit stdbool
stdckdint stddef stdint stdio stdlib stdnoreturn string strings syscall sysexits syslimits syslog
tar termios tgmath threads time uchar ucontext ulimit unistd unwind utime utmp utmpx vadefs values
varargs vcruntime wait wchar wctype windows wordexp
"""
_BUILD_NAMES = """
all all_build aux clean con debug edit_cache general help install nul optimized package
package_source preinstall prn rebuild_cache test zero_check
"""
"""What CMake keeps for its own targets and keywords, and Windows for its devices."""
_TAKEN_PREFIX = re.compile(
    r"[frswx]"  # as in the C library's R_OK and S_OK
    rf"|{INTRINSICS_HEADERS}"
    r"|[mv]|rl|i32|i64|mask|attention|rushlight(_.*)?"  # our own
)
_LIBRARY_NAME = re.compile(
    r"(max_align|u?int_(least|fast)\d+|sig_atomic|(pthread|posix)_\w+|(thrd_start|tss_dtor))_t|va_(arg|copy|end|list|start)|(aligned|posix)_(alloc|memalign)|(at_)?quick_exit"
    r"|atomic_(init|load|store|exchange)|call_once|jmp_buf"
    r"|clock_(get|set)time|time(r_(create|delete)|spec_get)|sem_(init|open|close|post|wait)"
)
RESERVED = frozenset((_KEYWORDS + _MACROS).split())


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


def model_prefix(name: str, functions: Iterable[str] = ()) -> str:
    """The start of every public name, and the stem of the model's files.

    It gets `_model` if a file, a macro or one of the `functions` would clash with another's.
    """
    prefix = identifier(name)
    public = [f"{prefix}_{each}" for each in (*functions, "weights")]
    macros = {f"{prefix.upper()}_{each}" for each in ("OK", "ALIGNED")}
    clashes = (
        prefix.lower() in (_SYSTEM_HEADERS + _BUILD_NAMES).split()
        or _TAKEN_PREFIX.fullmatch(prefix.lower())
        or any(_LIBRARY_NAME.fullmatch(each) or each in RESERVED for each in public)
        or not (_names_in_our_headers() | macros).isdisjoint(public)
    )
    return f"{prefix}_model" if clashes else prefix


@cache
def _names_in_our_headers() -> frozenset[str]:
    folders = (files("rushlight").joinpath(name) for name in ("c/emit/include", "targets"))
    headers = (file for folder in folders for file in folder.iterdir() if file.name.endswith(".h"))
    return frozenset(name for file in headers for name in re.findall(r"\w+", file.read_text()))
