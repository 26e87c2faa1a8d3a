"""Source files in each language that has a grammar."""

# Path: the grammar's module and function, an opening, and a part to repeat with # as its number.
SAMPLES = {
    "A.java": (
        "java",
        "language",
        "package p;\n",
        'class C# { int f(int a) { if (a > #) g("é日本", a); return a; } }\n',
    ),
    "a.py": ("python", "language", "import os\n", 'def f#(a):\n    if a > #:\n        g("é日本", a)\n    return a\n'),
    "a.js": ("javascript", "language", "", "function f#(a) { if (a > #) { g(`é${a}`); } return a; }\n"),
    "a.jsx": ("javascript", "language", "", 'const F# = (a) => <div id="é">{a.map((b) => <B n={#} />)}</div>;\n'),
    "a.ts": ("typescript", "language_typescript", "", "function f#(a: unknown): number { return <number>a + #; }\n"),
    "a.tsx": ("typescript", "language_tsx", "", "const F# = (a: Props) => <div id={#}>{a.b as string}</div>;\n"),
    "a.c": ("c", "language", "typedef int t;\n", 'int f#(t *class) { if (*class > #) g("é"); return *class; }\n'),
    "a.h": ("cpp", "language", "", "template <class T> class C# { public: T f(T a) const { return a + #; } };\n"),
    "a.cpp": ("cpp", "language", "", "namespace n# { auto f(std::vector<int> &v) { return v[#] + 1; } }\n"),
    "a.cs": ("c_sharp", "language", "using System;\n", 'class C# { string F(int a) => a > # ? $"é{a}" : null; }\n'),
    "a.go": ("go", "language", "package p\n", 'func f#(a int) int {\n\tif a > # {\n\t\tg("é")\n\t}\n\treturn a\n}\n'),
    "a.rs": ("rust", "language", "use std::io;\n", 'fn f#(a: i32) -> i32 { if a > # { println!("é"); } a }\n'),
    "a.kt": ("kotlin", "language", "package p\n", 'fun f#(a: Int): Int {\n  if (a > #) g("é$a")\n  return a\n}\n'),
    "a.rb": ("ruby", "language", "require 'set'\n", 'def f#(a)\n  g("é", a) if a > #\n  a\nend\n'),
    "a.php": ("php", "language_php", "<?php\n", 'function f#($a) { if ($a > #) { g("é", $a); } return $a; }\n'),
    "a.swift": ("swift", "language", "import Foundation\n", 'func f#(a: Int) -> Int {\n  g("é", a)\n  return a\n}\n'),
    "a.scala": ("scala", "language", "package p\n", 'object C# { def f(a: Int): Int = if (a > #) g("é") else a }\n'),
    "a.sh": ("bash", "language", "set -e\n", 'f#() {\n  if [ "$1" -gt # ]; then echo "é $1"; fi\n}\n'),
}


def sample(path, parts=40):
    *_, opening, part = SAMPLES[path]
    return opening + "".join(part.replace("#", str(n)) for n in range(parts))
