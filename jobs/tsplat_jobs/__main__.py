from tsplat_jobs.cli.main import run_program

run_program()
