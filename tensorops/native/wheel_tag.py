"""The build's command for wheels. Nothing imports this at run time."""

import sysconfig

from setuptools.command.bdist_wheel import bdist_wheel


class StableWheel(bdist_wheel):
    """One wheel serves Python 3.11 and all later ones. setuptools refuses that tag on a free-threaded Python."""

    def finalize_options(self) -> None:
        self.py_limited_api = not sysconfig.get_config_var("Py_GIL_DISABLED") and "cp311"
        super().finalize_options()
