"""The files that the filters know by their paths.

The lists are narrower than GitHub Linguist's, which also takes a project's own `cache/`, `env/`, `.github/`, `*.d.ts`
and `controls.js` for vendored.
"""

from datakit.paths import PART, extensions, files, folders, top_folders

LOCK_FILE = (
    extensions("lock", "lockfile", r"lock\.(?:json|ya?ml|hcl)"),
    files(
        r"(?:package|pnpm|npm|conda|packages)-lock\.(?:json|ya?ml)|npm-shrinkwrap\.json|go(?:\.work)?\.sum",
        r"(?:package|cartfile)\.resolved|pylock(?:\.[\w-]+)?\.toml|cabal\.project\.freeze|project\.assets\.json",
        r"gradle/verification-metadata\.xml|\.pnp\.(?:c?js|loader\.mjs|data\.json)",
    ),
    files(r"(?:Julia)?Manifest\.toml"),
)

MINIFIED = (r"[.-]min\.(?:[cm]?js|css)$",)

_WEB_LIBRARIES = (
    r"jquery(?:[.-](?:ui|slim|min|\d++))*+",
    r"bootstrap(?:\.bundle|-theme)?[.-](?:min|\d[\d.]*)",
    r"(?:angular|backbone|d3|ember|knockout|lodash|modernizr|moment|mootools|react|underscore|vue)[.-]v?\d[\d.]*",
    "font-?awesome|html5shiv|modernizr|mathjax|ckeditor",
)
VENDORED = (
    folders(
        # What package managers install.
        r"node_modules|bower_components|jspm_packages|\.yarn|\.pnpm-store|flow-typed",
        r"site-packages|dist-packages|\.venv|\.tox|\.nox|\.eggs|__pypackages__|conda-meta|lib/python\d\.\d+",
        r"\.?v?env[\d._-]*/(?:bin|lib64|include|share)",
        r"\.terraform|elm-stuff|\.cargo/registry|pkg/mod|\.dart_tool|\.build/checkouts|(?:renv|packrat)/lib(?:rary)?",
        r"vcpkg_installed|_deps|lua_modules|library/packagecache|wwwroot/lib|packages/[\w.]+(?:\.\d+){3}",
        # What projects and build tools copy in.
        r"(?:third|3rd)[-_]?party|gradle/wrapper|\.mvn/wrapper",
    ),
    folders(r"Pods|Carthage|Godeps|\.?v?env[\d._-]*/Scripts"),
    top_folders(f"deps/{PART}+"),
    files(
        r"pyvenv\.cfg|bin/activate(?:\.\w+|_this\.py)?|bin/pip[\d.]*",
        rf"(?:{'|'.join(_WEB_LIBRARIES)})\.(?:js|css)|(?:bootstrap(?:-theme)?|normalize)\.css",
        r"gradlew(?:\.bat)?|mvnw(?:\.cmd)?|config\.(?:guess|sub)|ltmain\.sh|install-sh|depcomp",
        r"(?:aclocal|libtool|ltoptions|ltsugar|ltversion|lt~obsolete)\.m4|cpplint\.py",
    ),
)
VENDOR_FOLDER = (folders("_?vendor(?:ed)?"),)
# These hold copies in most projects, and the project's own code in some.
LIKELY_VENDOR_FOLDER = (folders("vendors|extern"), top_folders("deps|dependencies|externals?"))
# In a package such as com/shop/vendor, or among an application's views, the word is the project's own subject.
OWN_VENDOR_FOLDER = (
    folders(
        r"(?:src/\w+/(?:java|kotlin|scala|groovy)|src/(?:pages|components|views)|app/(?:views|controllers|models))"
        rf"/(?:{PART}+/){{0,20}}(?:vendors?|extern)"
    ),
    rf"/(?:com|org|net|io)/(?:{PART}+/){{0,20}}(?:vendors?|extern)/.*\.(?:java|kt|scala|groovy)$",
)

BUNDLE = (
    r"/dist/.*\.(?:[cm]?js|css|d\.ts|html)$",
    folders(r"\.next|\.nuxt|\.svelte-kit"),
    extensions(r"(?:bundle|chunk)\.(?:js|css)", r"(?:[cm]?js|css|ts)\.map"),
)
GENERATED = (
    folders(
        rf"__generated__|generated-(?:test-)?sources|\.idea|{PART}+\.egg-info",
        rf"cmakefiles|htmlcov|lcov-report|docs?/_build|{PART}+\.xc(?:odeproj|workspace)",
    ),
    r"_pb(?:2(?:_grpc)?\.pyi?|\.js|\.d\.ts|\.rb)$",
    extensions(
        r"pb(?:\.gw)?\.(?:go|cc|h|c|swift)|pb(?:enum|json|grpc)?\.dart",
        r"designer\.(?:cs|vb)|feature\.cs|g(?:\.i)?\.cs|(?:g|freezed)\.dart|generated\.\w+",
    ),
    files(rf"zz_generated{PART}*\.go"),
)

# Formats that people write when they are short, and programs when they are long.
DATA_FORMAT = (extensions("json[l5]?|ndjson|geojson|ya?ml|xml|svg|txt|[ct]sv|log|dat|snap|golden"),)
NOT_DATA_FORMAT = (files(r"cmakelists\.txt|pom\.xml|build\.xml"), folders(r"\.github"))
