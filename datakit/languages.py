"""The languages that `--lang` knows. Adding one is adding a row."""

from collections.abc import Iterable
from typing import NamedTuple

from datakit.errors import UsageError, suggest


class Language(NamedTuple):
    """Lists are separated by spaces, and in lower case. An extension in several rows belongs to the first."""

    name: str
    extensions: str
    aliases: str = ""  # As datasets spell the name, with "-" for a space.
    file_names: str = ""
    is_code: bool = True  # False for prose and configuration, which dataset repositories hold too.


LANGUAGES = (
    Language("java", ".java"),
    Language("python", ".py .pyi .pyw", "py python2 python3", "sconstruct sconscript"),
    Language("javascript", ".js .mjs .cjs .jsx", "js jsx node"),
    Language("typescript", ".ts .mts .cts .tsx", "ts tsx"),
    Language("c", ".c .h"),
    Language("cpp", ".cpp .cc .cxx .c++ .hpp .hh .hxx .h++ .ipp .tpp .inl .h", "c++ cxx"),
    Language("csharp", ".cs .csx", "c# c-sharp cs"),
    Language("go", ".go", "golang"),
    Language("rust", ".rs", "rs"),
    Language("assembly", ".asm .s .nasm", "asm"),
    Language("batchfile", ".bat .cmd", "batch"),
    Language("clojure", ".clj .cljs .cljc"),
    Language("cmake", ".cmake", "", "cmakelists.txt"),
    Language("cobol", ".cob .cbl"),
    Language("css", ".css"),
    Language("cuda", ".cu .cuh"),
    Language("d", ".d"),
    Language("dart", ".dart"),
    Language("dockerfile", ".dockerfile", "docker", "dockerfile containerfile"),
    Language("elixir", ".ex .exs"),
    Language("elm", ".elm"),
    Language("emacs-lisp", ".el", "elisp"),
    Language("erlang", ".erl .hrl"),
    Language("fortran", ".f .for .f77 .f90 .f95 .f03 .f08"),
    Language("fsharp", ".fs .fsi .fsx", "f# f-sharp"),
    Language("glsl", ".glsl .vert .frag"),
    Language("groovy", ".groovy .gradle", "", "jenkinsfile"),
    Language("haskell", ".hs .lhs"),
    Language("hcl", ".tf .hcl", "terraform"),
    Language("julia", ".jl"),
    Language("kotlin", ".kt .kts", "kt"),
    Language("lean", ".lean"),
    Language("lisp", ".lisp .lsp", "common-lisp"),
    Language("lua", ".lua"),
    Language("makefile", ".mk .mak", "make", "makefile gnumakefile"),
    Language("nim", ".nim"),
    Language("nix", ".nix"),
    Language("objective-c", ".m .mm .h", "objc objective-c++"),
    Language("matlab", ".m"),
    Language("ocaml", ".ml .mli"),
    Language("pascal", ".pas .dpr"),
    Language("perl", ".pl .pm"),
    Language("php", ".php .phtml"),
    Language("powershell", ".ps1 .psm1 .psd1"),
    Language("protobuf", ".proto", "protocol-buffer"),
    Language("r", ".r"),
    Language("racket", ".rkt"),
    Language("ruby", ".rb .rake .gemspec", "rb", "rakefile gemfile"),
    Language("scala", ".scala .sbt .sc"),
    Language("scheme", ".scm .ss"),
    Language("scss", ".scss .sass", "sass"),
    Language("shell", ".sh .bash .zsh .ksh", "bash sh zsh"),
    Language("solidity", ".sol"),
    Language("sql", ".sql"),
    Language("svelte", ".svelte"),
    Language("swift", ".swift"),
    Language("tcl", ".tcl"),
    Language("verilog", ".v .vh .sv .svh", "systemverilog"),
    Language("vhdl", ".vhd .vhdl"),
    Language("visual-basic", ".vb .vbs .bas", "vb visual-basic-.net"),
    Language("vue", ".vue"),
    Language("zig", ".zig"),
    Language("html", ".html .htm .xhtml", is_code=False),
    Language("json", ".json", is_code=False),
    Language("jupyter", ".ipynb", "jupyter-notebook", is_code=False),
    Language("markdown", ".md .markdown .mdx", "md", is_code=False),
    Language("restructuredtext", ".rst", "rst", is_code=False),
    Language("tex", ".tex .sty", "latex", is_code=False),
    Language("text", ".txt .text", "txt", is_code=False),
    Language("toml", ".toml", is_code=False),
    Language("xml", ".xml .xsd .xsl .xslt", is_code=False),
    Language("yaml", ".yaml .yml", "yml", is_code=False),
)


def _by_key(languages: Iterable[Language]) -> dict[str, str]:
    found: dict[str, str] = {}
    for row in languages:
        for key in f"{row.extensions} {row.file_names}".split():
            found.setdefault(key, row.name)
    return found


_BY_NAME = {name: row.name for row in LANGUAGES for name in (row.name, *row.aliases.split())}
_BY_KEY = _by_key(LANGUAGES)
CODE = frozenset(row.name for row in LANGUAGES if row.is_code)
JUPYTER = "jupyter"
ALL_CODE = "code"  # For --lang: every language of CODE, and notebooks.
DOTTED_FILE_NAMES = tuple(key for key in _BY_KEY if "." in key[1:])


def named(spelling: str) -> str | None:
    """The language that a person or a dataset calls so: "C++" is "cpp"."""
    return _BY_NAME.get(spelling.strip().lower().replace(" ", "-").replace("_", "-"))


def key_of(path: str) -> str:
    """What tells a file's language: its extension with the dot, or else its name, in lower case."""
    name = path[path.rfind("/") + 1 :].lower()
    dot = name.rfind(".")
    return name if dot < 0 or name in DOTTED_FILE_NAMES else name[dot:]


def of_path(path: str) -> str | None:
    return _BY_KEY.get(key_of(path))


def parse(words: Iterable[str]) -> tuple[str, ...]:
    """The values of `--lang` as sorted language names and raw extensions."""
    chosen = set()
    for word in (word.strip().lower() for listed in words for word in listed.split(",")):
        if word.startswith((".", "*.")):
            extension = word.removeprefix("*")
            if extension == "." or key_of(extension) != extension:
                raise UsageError(f'--lang cannot be "{word}". Give the last extension alone, such as ".ts".')
            chosen.add(extension)
        elif named(word) or word == ALL_CODE:
            chosen.add(named(word) or word)
        elif word:
            raise UsageError(
                f'--lang does not know "{word}". {suggest(word, _BY_NAME)} For a file extension, write ".{word}".'
            )
    return tuple(sorted(chosen))


class Selection:
    """What parsed `--lang` values select. With none, that is everything."""

    def __init__(self, chosen: tuple[str, ...]) -> None:
        if ALL_CODE in chosen:
            chosen = (*chosen, *sorted(CODE), JUPYTER)
        own = _by_key(row for row in LANGUAGES if row.name in chosen)
        self.chosen = chosen
        self.extensions = [word for word in chosen if word.startswith(".")]
        self.keys = frozenset([*own, *self.extensions])
        self.languages = _BY_KEY | own  # With --lang cpp, a .h file is C++.

    def wants(self, path: str) -> bool:
        return not self.chosen or key_of(path) in self.keys

    def language(self, path: str) -> str | None:
        return self.languages.get(key_of(path))

    def judge(self, path: str | None, spelled: str | None) -> tuple[str | None, bool]:
        """A table row's language, and whether it is selected. A known name outranks the path. A row with neither is."""
        known = named(spelled) if spelled else None
        language = known or (self.language(path) if path else None)
        if not self.chosen or (path is None and spelled is None) or language in self.chosen:
            return language, True
        if path is None:
            return language, known is not None and known in map(of_path, self.extensions)
        return language, key_of(path) in self.extensions
