from tests.support.vision import vision_folder as vision_folder
