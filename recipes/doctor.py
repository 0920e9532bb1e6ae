"""Where release 0.1.0 had `fusezoo.doctor`. Its installed script and `python -m` come here."""

from fusezoo.doctor import main

if __name__ == "__main__":
    main()
