"""The protocols of a PACS: DICOMweb and DIMSE, searching, and their settings."""
