from stepcheck.cli.main import main

main(prog_name="stepcheck")
