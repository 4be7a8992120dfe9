"""The built-in methods, registered as any plugin's are."""

from collections.abc import Callable

from medvcd_sdk.methods.avisc import AvisC
from medvcd_sdk.methods.controls import CutoffOnly, YesBias
from medvcd_sdk.methods.damro import DAMRO
from medvcd_sdk.methods.deco import DeCo
from medvcd_sdk.methods.dola import DoLa
from medvcd_sdk.methods.icd import ICD
from medvcd_sdk.methods.m3id import M3ID
from medvcd_sdk.methods.medvcd import MedVCD, MedVCDPaper
from medvcd_sdk.methods.only import ONLY
from medvcd_sdk.methods.opera import OPERA
from medvcd_sdk.methods.pai import PAI
from medvcd_sdk.methods.plain import Plain
from medvcd_sdk.methods.sid import SID
from medvcd_sdk.methods.vaf import VAF
from medvcd_sdk.methods.vcd import VCD
from medvcd_sdk.methods.vista import VISTA
from medvcd_sdk.plugin.hookspecs import hookimpl
from medvcd_sdk.plugin.method import Method

__all__ = [
    "DAMRO",
    "ICD",
    "M3ID",
    "ONLY",
    "OPERA",
    "PAI",
    "SID",
    "VAF",
    "VCD",
    "VISTA",
    "AvisC",
    "CutoffOnly",
    "DeCo",
    "DoLa",
    "YesBias",
]


@hookimpl
def medvcd_register_methods(register: Callable[[type[Method]], None]) -> None:
    """Register each built-in method."""
    baselines = (VCD, DoLa, OPERA, AvisC, M3ID, DAMRO, PAI, ICD, SID, DeCo, VAF, VISTA, ONLY)
    for method in (Plain, MedVCD, MedVCDPaper, *baselines, CutoffOnly, YesBias):
        register(method)
