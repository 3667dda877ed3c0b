# Untried: this recipe has not been run under Spack.
# `spack repo add packaging/spack`, then in the clone: `spack dev-build hvdlaunch@0.2.0`.

from spack.package import Executable, Package, depends_on, join_path, version


class Hvdlaunch(Package):
    """Launch Horovod on Slurm on the fast path, or stop in seconds and say why.

    Not a PythonPackage: loading one would put hvdlaunch's libraries, and its Python, into the user's
    training environment. pip fetches the libraries into a private environment.
    """

    has_code = False  # there is no release to download: dev-build takes the clone

    version("0.2.0")

    depends_on("python@3.10:+ssl+zlib", type=("build", "link"))

    def install(self, spec, prefix):
        bootstrap = join_path(self.stage.path, "bootstrap")
        spec["python"].command("-m", "venv", bootstrap)
        Executable(join_path(bootstrap, "bin", "python"))("-m", "pip", "install", self.stage.source_path)
        Executable(join_path(bootstrap, "bin", "hvdlaunch"))("site", "install", "--prefix", prefix)

    def setup_run_environment(self, env):
        env.prepend_path("MANPATH", self.prefix.default.share.man)
        env.set("HVDLAUNCH_SITE", "/etc/hvdlaunch")  # outside the prefix, so that it outlives an upgrade
