"""Names and bytes as C's text. Nothing that a user has named reaches the output by another way."""

import re
import unicodedata
from collections.abc import Collection, Iterable

from opgen_runtime._errors import InvalidArgument

# The keywords of C and C++, and the macros in lower case that compilers and common headers define.
_RESERVED = """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class co_await co_return co_yield
    compl complex concept const const_cast consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum errno explicit export extern false float for friend goto i386 if imaginary inline int linux
    long math_errhandling mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq private protected
    public register reinterpret_cast requires restrict return sa_handler sa_sigaction short signed sizeof st_atime
    st_ctime st_mtime static static_assert static_cast stderr stdin stdout struct switch template this thread_local
    throw true try typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void volatile while
    xor xor_eq
""".split()  # noqa: SIM905
# PREFIX.h would hide one of the system's headers, or PREFIX_t or PREFIX_open would be one of its names.
_TAKEN_PREFIXES = re.compile(
    """u?int([0-9]+|max|ptr|_.*)?|char[0-9]+|alloca|assert|complex|cpuid|ctype|cuda|dirent|dlfcn|elf|endian|errno|error|fcntl
    |features|fenv|float|inttypes|limits|locale|malloc|math|memory|poll|pthread(_.*)?|sched|search|semaphore|setjmp|signal
    |std(align|arg|atomic|bool|def|int|io|lib)|strings?|syscall|threads|time|uchar|unistd|values|wait|wchar|wctype|blkcnt
    |blksize|caddr|clock|clockid|cnd|cpu_set|daddr|dev|l*div|double|fpos|fsid|gid|iconv|id|ino|key|l?off|max_align|mbstate
    |mode|mq|mtx|nlink|nullptr|pid|ptrdiff|quad|register|sem|shm|sigset|s?size|stack|thrd|timer|uid|useconds|wint|og|og_.*""",
    re.VERBOSE,
)
_ESCAPES = [chr(it) if 32 <= it < 127 and chr(it) not in '"\\?' else f"\\{it:03o}" for it in range(256)]
_LINE_BYTES, _COLUMNS = 512, 120


def identifier(name: str) -> str:
    """Its ASCII letters and digits, without their accents, and one underscore for whatever lies between them."""
    plain = "".join(it for it in unicodedata.normalize("NFKD", name) if not unicodedata.combining(it))
    return "_".join(re.findall("[A-Za-z0-9]+", plain))


def prefix_from(name: str) -> str:
    prefix = identifier(name)
    prefix = f"bundle_{prefix}" if prefix[:1].isdigit() else prefix
    if not prefix or _TAKEN_PREFIXES.fullmatch(prefix):
        reason = "is one of the system's names" if prefix else "has no letter or digit that C allows"
        raise InvalidArgument(f"the prefix {name!r} {reason}; give another with --prefix")
    return prefix


def parameter_names(names: Iterable[tuple[str, str]], taken: Collection[str]) -> list[str]:
    """Each comes with one to use if nothing is left of it. They are in lower case, since any capital may be a macro."""
    found: dict[str, None] = {}
    for name, otherwise in names:
        own = identifier(name).lower()
        own = own if own[:1].isalpha() else otherwise + own
        own += "_" * (own in _RESERVED or own.endswith("_t"))
        stem, count = own.rstrip("_"), 1
        while own in found or own in taken:
            own = f"{stem}_{(count := count + 1)}"
        found[own] = None
    return [*found]


def wrapped(declaration: str) -> str:
    """On lines that break only between its parameters."""
    first, *others = declaration.split(", ")
    lines = [first]
    for it in others:
        lines[-1:] = [f"{lines[-1]}, {it}"] if len(lines[-1] + it) < _COLUMNS - 2 else [f"{lines[-1]},", f"    {it}"]
    return "\n".join(lines)


def literal(text: str | bytes) -> str:
    """Compilers read a string many times faster than a list of numbers."""
    data = (text.encode(errors="backslashreplace") if isinstance(text, str) else text).decode("latin-1")
    lines = (data[at : at + _LINE_BYTES].translate(_ESCAPES) for at in range(0, len(data) or 1, _LINE_BYTES))
    return "\n".join(f'"{it}"' for it in lines)
