"""The parts of other projects' APIs that casfs uses. `tools/make-protos` generates the Python from the .proto files.

Only the names of services and methods, and the numbers and types of fields, go on the wire. So fields that casfs never
reads are left out, and messages of one shape share one name.
"""
