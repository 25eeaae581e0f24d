"""`keepwire doctor`."""

import json

from typer import Exit

from keepwire.cli.common import CaFileOption, ConfigOption, DataDirOption, JsonOption, load_settings


def doctor(
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    ca_file: CaFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check this host, the configuration and the running server. Exits 1 on a problem."""
    from keepwire.tools.doctor.examination import examine

    findings = examine(load_settings(config, data_dir=data_dir), ca_file=ca_file)
    levels = [finding.level for finding in findings]
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings]))
    else:
        for level, subject, found, advice in findings:
            print(f"{level if level == 'ok' else level.upper():<8} {subject}: {found}")
            if advice:
                print(f"{'':<8} {advice}")
        print(f"Problems: {levels.count('problem')}. Warnings: {levels.count('warning')}.")
    raise Exit(1 if "problem" in levels else 0)
