"""Carries out a Dockerfile's steps without Docker, on Linux.

A stage is a folder, and a step runs with that folder as its root, in a mount namespace of its own.
This machine's system folders and Python, read-only, stand in for the base image. An instruction
or flag that is not known here is an error, so no step of a Dockerfile can go untested.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

AS_ROOT = os.geteuid() == 0
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")
_NETWORK_SETTINGS = re.compile(
    r"(?i)\w+_proxy|\w+_CA_BUNDLE|SSL_CERT_\w+|PIP_(CERT|INDEX_URL)|UV_\w*INDEX\w*"
    r"|HF_ENDPOINT|HF_HUB_(\w+_TIMEOUT|DISABLE_XET)"
)


@dataclass
class Image:
    folder: Path
    python_prefix: Path
    env: dict[str, str]
    uid: int = 0
    workdir: str = "/"
    ports: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    health_check: list[str] = field(default_factory=list)
    log: str = ""

    def path(self, inside):
        return self.folder / os.path.join(self.workdir, inside).lstrip("/")

    def start(self, command, env=None, *, uid=None, read_only=False, shm=True, **options):
        """Like `docker run`, on this machine's network. The process is the command itself."""
        root, uid = shlex.quote(str(self.folder)), self.uid if uid is None else uid
        lent = [Path(name) for name in _SYSTEM if Path(name).exists()]
        for folder in (self.python_prefix, Path("/etc/resolv.conf").resolve().parent):
            lent += [] if any(map(folder.is_relative_to, lent)) else [folder]
        for folder in (*lent, "/proc", "/dev/shm"):
            self.path(folder).mkdir(parents=True, exist_ok=True)
        for device in _DEVICES:
            self.path(device).touch()

        steps = [f"mount --bind {'-o ro' * read_only} {root} {root}"]
        for path in (shlex.quote(str(folder)) for folder in lent):
            steps += [f"mount --rbind -o ro {path} {root}{path}"]
        steps += [f"mount --rbind {path} {root}{path}" for path in ("/proc", *_DEVICES)]
        steps += [f"mount -t tmpfs -o size=64m shm {root}/dev/shm"] * shm
        user = ["-S", "-G"] if AS_ROOT else ["--map-user", "--map-group"]
        variables = {"HOME": "/"} | self.env | (env or {})
        enter = [
            *("unshare", user[0], str(uid), user[1], str(uid)),
            *("--root", str(self.folder), "--wd", self.workdir),
            *("env", "-i", *(f"{name}={value}" for name, value in variables.items()), *command),
        ]
        script = " && ".join([*steps, f"exec {shlex.join(enter)}"])
        namespace = ["unshare", "--mount", *([] if AS_ROOT else ["--map-root-user"])]
        return subprocess.Popen([*namespace, "sh", "-c", script], umask=0o022, **options)

    def run(self, command, env=None, **options):
        """The command's status, and all that it printed."""
        process = self.start(
            command, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
        )
        output = process.communicate()[0]
        return process.returncode, output


class Engine:
    def __init__(self, context, new_folder, find_python):
        self._new_folder = new_folder
        self._find_python = find_python
        self._stages = {}
        self.context = new_folder() / "context"
        shutil.copytree(context, self.context, ignore=_ignorer(context))

    def build(self, dockerfile, **arguments):
        """Stages before the first ARG are built once, as Docker's cache would have it."""
        named, cacheable, declared = {}, True, set()
        for origin, *steps in _stages((self.context / dockerfile).read_text()):
            parent, _, name = origin[1].partition(" AS ")
            declared |= {text.partition("=")[0] for word, text in steps if word == "ARG"}
            cacheable = cacheable and not declared
            image = self._stages.get((dockerfile, name)) if cacheable else None
            if image is None:
                image = self._child(named[parent]) if parent in named else self._base(parent)
                scope = {}
                for word, text in steps:
                    self._carry_out(image, word, text, arguments, scope, named)
            if cacheable:
                self._stages[dockerfile, name] = image
            named[name] = image
        assert arguments.keys() <= declared, "the Dockerfile has no such ARG"
        return replace(image, log="".join(stage.log for stage in named.values()))

    def _base(self, reference):
        python = self._find_python(re.fullmatch(r"python:([\d.]+)-slim-\w+", reference)[1])
        image = Image(self._new_folder(), python.parents[1], {"PATH": f"{python.parent}:/usr/bin"})
        image.folder.chmod(0o755)
        image.path("/tmp").mkdir()
        image.path("/tmp").chmod(0o1777)
        return image

    def _child(self, parent):
        image = replace(parent, folder=self._new_folder(), env=dict(parent.env), log="")
        _link_tree(parent.folder, image.folder)
        return image

    def _carry_out(self, image, word, text, arguments, scope, named):
        if word == "ARG":
            name, _, default = text.partition("=")
            scope[name] = arguments.get(name, default)
        elif word == "ENV":
            pairs = _expand(text, scope | image.env)
            image.env |= dict(pair.split("=", 1) for pair in pairs)
        elif word == "USER":
            image.uid = int(text.partition(":")[0])
        elif word == "WORKDIR":
            image.workdir = text
            image.path(text).mkdir(parents=True, exist_ok=True)
        elif word == "COPY":
            self._copy(image, text.split(), named)
        elif word == "RUN" and image.uid == 0:
            _check_installed(text)
        elif word == "RUN":
            network = {k: v for k, v in os.environ.items() if _NETWORK_SETTINGS.fullmatch(k)}
            status, output = image.run(["sh", "-c", text], network | scope)
            image.log += output
            if status:
                raise BuildError(f"RUN {text}\n{image.log}")
        elif word == "EXPOSE":
            image.ports = text.split()
        elif word == "HEALTHCHECK":
            image.health_check = json.loads(text.partition("CMD ")[2])
        elif word == "CMD":
            image.command = json.loads(text)
        else:
            raise NotImplementedError(word)

    def _copy(self, image, words, named):
        flags = dict(word.split("=") for word in words if word.startswith("--"))
        assert flags.keys() <= {"--from", "--chown"}
        *sources, target = words[len(flags) :]
        destination = image.path(target)
        destination.mkdir(parents=True, exist_ok=True)
        for source in sources:
            if "--from" in flags:
                _link_tree(named[flags["--from"]].path(source), destination)
            elif (self.context / source).is_dir():
                shutil.copytree(self.context / source, destination, dirs_exist_ok=True)
            else:
                assert target.endswith("/")
                shutil.copy(self.context / source, destination)
        if "--chown" in flags and AS_ROOT:
            subprocess.run(["chown", "-R", flags["--chown"], destination], check=True)


class BuildError(Exception):
    """A RUN step failed."""


def _check_installed(step):
    """Only apt-get may run as root. The system folders are this machine's, so it must have run."""
    command = re.search(r"apt-get install ([^&]*)", step)
    assert command, f"this step runs as root: {step}"
    packages = [word for word in command[1].split() if not word.startswith("-")]
    subprocess.run(["dpkg", "--status", *packages], stdout=subprocess.DEVNULL, check=True)
    subprocess.run(["sh", "-n", "-c", step], check=True)


def _stages(text):
    lines = "\n".join(line for line in text.splitlines() if not line.lstrip().startswith("#"))
    stages = []
    for line in filter(str.strip, lines.replace("\\\n", "").splitlines()):
        word, _, rest = line.partition(" ")
        stages += [[]] if word == "FROM" else []
        stages[-1].append((word, rest.strip()))
    return stages


def _expand(text, variables):
    """Docker takes its $NAME and ${NAME:+word} from the shell."""
    command = ["/bin/sh", "-c", f"printf '%s\\n' {text}"]
    return subprocess.check_output(command, env=variables, text=True).splitlines()


def _link_tree(source, destination):
    subprocess.run(["cp", "--archive", "--link", f"{source}/.", destination], check=True)


def _ignorer(context):
    file = context / ".dockerignore"
    lines = file.read_text().splitlines() if file.exists() else []
    patterns = [line for line in lines if line and not line.startswith("#")]
    assert not any(pattern.startswith("!") for pattern in patterns)

    def ignored(path):
        return any(
            fnmatch(path.name, pattern[3:]) if pattern.startswith("**/") else path == Path(pattern)
            for pattern in patterns
        )

    return lambda folder, names: [n for n in names if ignored(Path(folder, n).relative_to(context))]
