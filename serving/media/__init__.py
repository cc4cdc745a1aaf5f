"""Images, audio and video as inputs. Decoders and the multimodal model are imported on first use."""
