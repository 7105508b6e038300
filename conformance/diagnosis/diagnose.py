from dataclasses import dataclass

from bitparity.reports.record import Cause


@dataclass
class Diagnosis:
    cause: Cause
    example: object

    def covers(self, o):
        return True


def diagnose(e):
    return Diagnosis(Cause(id="unexplained", kind="unexplained", text="unexplained"), e.failing[0])
