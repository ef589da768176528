from lakm_scale.cli import main

main()
