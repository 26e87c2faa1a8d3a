"""Files, tables and hub datasets in; batches of documents out. `corpus.Corpus` is the way in.

1. `discovery` turns each SOURCE argument into *inputs*, one for each file. `walking` lists a folder, `layouts` says
   whether it holds code or data, and `folders` adds what `git` and `licenses` know of each file.
2. `scanning` looks through each table or archive once, with its reader in `formats`, and finds its *extents*: the
   stretches that a worker can read alone.
3. `portions` divides the files and extents among tasks, and reads a task's share. `batches` makes documents of files,
   and `tables` makes them of rows, by the roles that `columns` gives to a table's columns.
"""
