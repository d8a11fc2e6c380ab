"""The ResilientTrainingJob resource, as pydantic models, and the CRD generated from them."""
