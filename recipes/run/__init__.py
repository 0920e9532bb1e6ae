"""One run of any experiment: its launch, its folder, and how it stops and resumes."""
