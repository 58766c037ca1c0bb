"""A hospital in a study that keeps one network of torch datasets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedbench.data.base import DataSource
from fedbench.deployment import census
from fedbench.deployment.final_fit import OWN_MODEL
from fedbench.deployment.hospital import SentTrial, StudyHospital
from fedbench.deployment.study import DeployedStudy
from fedbench.final.network import keeping
from fedbench.final.network_model import write_network
from fedbench.final.site import Fitted
from fedbench.runtimes.site import Site
from fedbench.small_cells import Rules
from fedbench.utils.outputs import output_folder


class NetworkHospital(StudyHospital):
    """A hospital that saves the network in its folder, with its own version, when it scores that."""

    def __init__(self, study: DeployedStudy, silo: str, data: DataSource, rules: Rules | None, folder: Path) -> None:
        super().__init__(study, silo, data, rules, study.state_in(folder))
        self._folder = folder

    def site(self, federation: Mapping[str, Any]) -> Site:
        site = super().site(federation)
        return site if census.is_census(federation) or SentTrial(**federation).tuning else keeping(site, self._keep)

    def _keep(self, fitted: Fitted) -> None:
        with output_folder(self._folder / OWN_MODEL, overwrite=True) as folder:
            write_network(folder, self.benchmark, self.study.methods[0], fitted)
